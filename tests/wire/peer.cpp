// A peer made of flatc's C++ bindings alone. It answers each line of input with one line.
//
//   read HEX            -> the message's fields, or "invalid" if the verifier refuses it
//   read-prefixed HEX   -> the same, for a message that follows its size
//   build FIELDS        -> HEX
//   build-prefixed FIELDS
//
// FIELDS are in slot order. Numbers are decimal; bytes are "x" and their hex digits, so never empty.

#include <cstring>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

#include "schema_generated.h"

using namespace protocol::fbs;
using Bytes = std::vector<uint8_t>;

static std::string to_hex(const void *data, size_t size) {
  std::string text = "x";
  for (size_t i = 0; i < size; i++) {
    const uint8_t byte = static_cast<const uint8_t *>(data)[i];
    text += "0123456789abcdef"[byte >> 4];
    text += "0123456789abcdef"[byte & 15];
  }
  return text;
}

template <typename Vector> static std::string to_hex(const Vector *vector) {
  return vector ? to_hex(vector->data(), vector->size()) : "x";
}

static Bytes next_bytes(std::istream &words) {
  std::string text;
  words >> text;
  const auto digit = [](char c) { return c <= '9' ? c - '0' : c - 'a' + 10; };
  Bytes bytes;
  for (size_t i = 1; i + 1 < text.size(); i += 2) bytes.push_back(digit(text[i]) << 4 | digit(text[i + 1]));
  return bytes;
}

static std::string read(std::istream &words, bool prefixed) {
  const Bytes frame = next_bytes(words);
  flatbuffers::Verifier verifier(frame.data(), frame.size());
  if (!(prefixed ? VerifySizePrefixedMessageBuffer(verifier) : VerifyMessageBuffer(verifier))) return "invalid";
  const Message *message = prefixed ? GetSizePrefixedMessage(frame.data()) : GetMessage(frame.data());
  const Micros *sent = message->sent_us();
  std::ostringstream out;
  out << to_hex(message->transaction_id(), sizeof(Uuid)) << ' ' << int(message->kind()) << ' '
      << int(message->status()) << ' ' << to_hex(message->sender()) << ' ' << to_hex(message->action()) << ' '
      << to_hex(message->payload()) << ' ' << message->timeout_ms() << ' ' << to_hex(message->traceparent()) << ' '
      << to_hex(message->cluster()) << ' ' << to_hex(message->recipient()) << ' '
      << (sent ? uint64_t(sent->high()) << 32 | sent->low() : 0) << ' ' << to_hex(message->tracestate());
  return out.str();
}

static std::string build(std::istream &words, bool prefixed) {
  flatbuffers::FlatBufferBuilder builder;
  const auto next_string = [&] {
    const Bytes text = next_bytes(words);
    return builder.CreateString(std::string(text.begin(), text.end()));
  };
  Uuid id;
  std::memcpy(static_cast<void *>(&id), next_bytes(words).data(), sizeof id);
  uint32_t kind, status, timeout_ms;
  words >> kind >> status;
  const auto sender = next_string();
  const auto action = next_string();
  const auto payload = builder.CreateVector(next_bytes(words));
  words >> timeout_ms;
  const auto traceparent = next_string();
  const auto cluster = next_string();
  const auto recipient = next_string();
  uint64_t sent_us;
  words >> sent_us;
  const Micros sent(uint32_t(sent_us), uint32_t(sent_us >> 32));
  const auto tracestate = next_string();
  const auto root = CreateMessage(builder, &id, Kind(kind), Status(status), sender, action, payload, timeout_ms,
                                  traceparent, cluster, recipient, sent_us ? &sent : nullptr, tracestate);
  prefixed ? FinishSizePrefixedMessageBuffer(builder, root) : FinishMessageBuffer(builder, root);
  return to_hex(builder.GetBufferPointer(), builder.GetSize());
}

int main() {
  std::ios::sync_with_stdio(false);
  for (std::string line, command; std::getline(std::cin, line);) {
    std::istringstream words(line);
    words >> command;
    const bool prefixed = command.find("-prefixed") != std::string::npos;
    std::cout << (command.rfind("read", 0) == 0 ? read(words, prefixed) : build(words, prefixed)) << std::endl;
  }
}
