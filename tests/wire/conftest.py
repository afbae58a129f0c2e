import shutil

import pytest
from wire.cpp_peer import CppPeer, missing_tool


@pytest.fixture(scope="session")
def cpp(tmp_path_factory):
    if missing := missing_tool():
        pytest.skip(f"the C++ peer needs {missing}")
    with CppPeer.start(tmp_path_factory.mktemp("cpp")) as peer:
        yield peer


@pytest.fixture(scope="session")
def flatc():
    return shutil.which("flatc") or pytest.skip("needs flatc")
