"""Add timers, cancel one, and run the rest on this thread."""

from taskreg import ManualDriver, TaskRegistry

driver = ManualDriver()
tasks = TaskRegistry(driver=driver)

tasks.schedule_delayed(0.01, print, "first")
unwanted = tasks.schedule_delayed(0.02, print, "never")
tasks.schedule_once("request-1", 1, on_completion=lambda error, received: print(error.name, received), timeout=0.03)
unwanted.cancel()

driver.run()
print("nothing is pending")
