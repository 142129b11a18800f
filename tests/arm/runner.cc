// Runs ops for _native.py, which is at the other end of stdin and stdout. Both ways carry fields:
// an int64 length and that many bytes. A reply starts with an error message, empty for success.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <list>

#include "core/call_counts.h"
#include "cpu/backend.h"
#include "python/binding/thread_pool.h"

namespace tfbs {
namespace {

std::string ReadField() {
  int64_t size;
  if (std::fread(&size, sizeof size, 1, stdin) != 1) _exit(0);
  std::string field(size, 0);
  if (std::fread(field.data(), 1, size, stdin) != field.size()) _exit(1);
  return field;
}

template <class T>
std::vector<T> Parse(const std::string& field) {
  std::vector<T> values(field.size() / sizeof(T));
  std::copy_n(field.data(), values.size() * sizeof(T), reinterpret_cast<char*>(values.data()));
  return values;
}

int64_t ReadInt() { return Parse<int64_t>(ReadField()).at(0); }

template <class T>
std::string Field(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::string Field(int64_t value) { return Field(std::vector<int64_t>{value}); }

// A copy of some bytes that ends at an unreadable page.
class Buffer {
 public:
  explicit Buffer(const std::string& bytes) : size_(bytes.size()) {
    const int64_t page = sysconf(_SC_PAGESIZE);
    mapped_ = RoundUp(size_, page) + page;
    base_ = static_cast<char*>(
        mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(base_ + mapped_ - page, page, PROT_NONE);
    data_ = base_ + mapped_ - page - size_;
    bytes.copy(data_, size_);
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { munmap(base_, mapped_); }

  char* data() const { return data_; }
  std::string bytes() const { return {data_, size_}; }

 private:
  size_t size_, mapped_;
  char *base_, *data_;
};

// A number comes as an int64 and a double, since only the schema knows which it is.
Attribute ParseAttribute(const Attribute& model, const std::string& field) {
  if (std::holds_alternative<std::string>(model)) return field;
  if (std::holds_alternative<float>(model)) return static_cast<float>(Parse<double>(field).at(1));
  const std::vector<int64_t> words = Parse<int64_t>(field);
  if (std::holds_alternative<bool>(model)) return words.at(0) != 0;
  if (std::holds_alternative<int64_t>(model)) return words.at(0);
  return words;
}

struct Call {
  Status Read() {
    const OpSchema& schema = *FindOpSchema(ReadField());
    AttributeMap attributes;
    for (int64_t count = ReadInt(); count > 0; --count) {
      const std::string name = ReadField();
      attributes[name] = ParseAttribute(schema.defaults.at(name), ReadField());
    }
    std::map<std::string, Tensor> given;
    for (int64_t count = ReadInt(); count > 0; --count) {
      Tensor& tensor = given[ReadField()];
      tensor = {DTypeFromName(ReadField()), Parse<int64_t>(ReadField())};
    }
    for (const OpSchema::Slot& slot : schema.inputs) inputs.push_back(given[slot.name]);
    threads = ReadInt();
    TFBS_RETURN_IF_ERROR(Op::Create(schema, attributes, op));
    return op->Infer(inputs, outputs);
  }

  // The workspace's size, then the name, dtype and shape of each output.
  void Describe(std::vector<std::string>& reply) const {
    reply.push_back(Field(cpu::WorkspaceBytesNow(*op, inputs, outputs, threads)));
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!outputs[i]) continue;
      reply.insert(reply.end(),
                   {op->schema().outputs[i].name, Name(outputs[i].dtype), Field(outputs[i].shape)});
    }
  }

  // Takes each buffer with the names of the tensors in it. Replies with the op's call count and
  // the buffers.
  Status Run(std::vector<std::string>& reply) {
    static auto* pool = new ThreadPool;
    std::list<Buffer> buffers;
    std::map<std::string, void*> places;
    for (int64_t count = ReadInt(); count > 0; --count) {
      void* data = buffers.emplace_back(ReadField()).data();
      for (int64_t names = ReadInt(); names > 0; --names) places[ReadField()] = data;
    }
    const OpSchema& schema = op->schema();
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i].data = places[schema.inputs[i].name];
    for (size_t i = 0; i < outputs.size(); ++i) {
      outputs[i].data = places[Concat("out ", schema.outputs[i].name)];
    }
    const Buffer workspace(std::string(cpu::WorkspaceBytesNow(*op, inputs, outputs, threads), -1));
    pool->Reserve(threads - 1);
    TFBS_RETURN_IF_ERROR(
        cpu::Run(*op, inputs, outputs, workspace.data(),
                 {threads, [](std::function<void()> work) { pool->Schedule(std::move(work)); }}));
    reply.push_back(Field(CallCount(Backend::kCpu, schema)));
    for (const Buffer& buffer : buffers) reply.push_back(buffer.bytes());
    return {};
  }

  std::unique_ptr<Op> op;
  Tensors inputs, outputs;
  int threads;
};

Status Serve(std::vector<std::string>& reply) {
  const std::string command = ReadField();
  if (command == "supported_isas") {
    reply = cpu::SupportedIsas();
    return {};
  }
  if (command == "cpu_isa") return cpu::ActiveIsa(reply.emplace_back());
  if (command == "set_isa") return cpu::SetIsa(ReadField());
  Call call;
  TFBS_RETURN_IF_ERROR(call.Read());
  if (command == "run") return call.Run(reply);
  call.Describe(reply);
  return {};
}

void WriteField(const std::string& field) {
  const std::string framed = Field(field.size()) + field;
  std::fwrite(framed.data(), 1, framed.size(), stdout);
}

}  // namespace
}  // namespace tfbs

int main() {
  for (;;) {
    std::vector<std::string> reply;
    tfbs::WriteField(tfbs::Serve(reply).message());
    tfbs::WriteField(tfbs::Field(reply.size()));
    for (const std::string& field : reply) tfbs::WriteField(field);
    std::fflush(stdout);
  }
}
