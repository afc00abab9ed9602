// steptape_codec_bench DIRECTORY: how small and how fast tensors are stored, beside plain LZ4 and Blosc. Each folder in
// the directory is a case, with a file STEP-TENSOR.DTYPE for each tensor. trained_tensors.py makes them.
#include <benchmark/benchmark.h>
#include <blosc.h>
#include <lz4.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <set>

#include "schema/limits.h"
#include "schema/value_writer.h"

namespace steptape {
namespace {

namespace fs = std::filesystem;

struct Block {
  DType dtype;
  uint64_t series;
  Bytes bytes;
};
using Case = std::vector<Block>;

Case ReadCase(const fs::path& folder) {
  Case blocks;
  for (const fs::path& path : std::set<fs::path>(fs::directory_iterator(folder), {})) {
    Node node;
    node.kind = Kind::kParameter;
    node.name = path.stem().string().substr(path.stem().string().find('-'));
    const DType dtype = DTypeNamed(path.extension().string().substr(1)).value();
    std::ifstream file(path, std::ios::binary);
    for (uint64_t at = 0, size = fs::file_size(path); at < size; at += kValueBlockBytes) {
      Bytes bytes(std::min<uint64_t>(kValueBlockBytes, size - at));
      file.read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
      blocks.push_back({dtype, SeriesOf(node, at / kValueBlockBytes), std::move(bytes)});
    }
  }
  return blocks;
}

void Report(benchmark::State& state, const Case& blocks, uint64_t stored) {
  uint64_t raw = 0;
  for (const Block& block : blocks) raw += block.bytes.size();
  state.SetBytesProcessed(static_cast<int64_t>(raw) * state.iterations());
  state.counters["ratio"] = static_cast<double>(raw) / static_cast<double>(stored);
}

class Nowhere final : public Destination, public WritableFile {
 public:
  Result<std::unique_ptr<WritableFile>> Create(const FileName&) override { return {std::make_unique<Nowhere>()}; }
  Result<size_t> Write(ByteSpan bytes) override { return bytes.size(); }
  Status Sync() override { return {}; }
  Status Close() override { return {}; }
};

// All that the writer thread does with a block but for the system call: content id, choice of filter, LZ4 and checksum.
void Steptape(benchmark::State& state, const Case& blocks) {
  uint64_t stored = 0;
  while (state.KeepRunning()) {
    Nowhere nowhere;
    ValueWriter writer(nowhere, {}, uint64_t{256} << 20);
    state.PauseTiming();
    std::vector<ValueBlock> queue;
    for (const auto& [dtype, series, bytes] : blocks) {
      queue.push_back({dtype, static_cast<uint32_t>(bytes.size()),
                       std::make_unique_for_overwrite<uint8_t[]>(bytes.size()), series});
      std::ranges::copy(bytes, queue.back().bytes.get());
    }
    state.ResumeTiming();
    for (ValueBlock& block : queue) std::ignore = writer.Write(0, std::move(block));
    stored = writer.file().size();
  }
  Report(state, blocks, stored);
}

using Compress = std::function<int(const Block&, Bytes& out)>;

void Peer(benchmark::State& state, const Case& blocks, const Compress& compress) {
  Bytes out(size_t{2} * kValueBlockBytes);
  uint64_t stored = 0;
  while (state.KeepRunning()) {
    stored = 0;
    for (const Block& block : blocks) stored += compress(block, out);
  }
  Report(state, blocks, stored);
}

int Lz4(const Block& block, Bytes& out) {
  return LZ4_compress_default(reinterpret_cast<const char*>(block.bytes.data()), reinterpret_cast<char*>(out.data()),
                              static_cast<int>(block.bytes.size()), static_cast<int>(out.size()));
}

Compress Blosc(int shuffle) {
  return [shuffle](const Block& block, Bytes& out) {
    return blosc_compress_ctx(/*clevel=*/9, shuffle, ElementSize(block.dtype), block.bytes.size(), block.bytes.data(),
                              out.data(), out.size(), "lz4", /*blocksize=*/0, /*numinternalthreads=*/1);
  };
}

}  // namespace
}  // namespace steptape

int main(int argc, char** argv) {
  using namespace steptape;
  benchmark::Initialize(&argc, argv);
  if (argc != 2) return 2;
  std::map<std::string, Case> cases;
  // NOLINTBEGIN(clang-analyzer-cplusplus.NewDeleteLeaks): the library owns what is registered.
  for (const fs::path& folder : std::set<fs::path>(fs::directory_iterator(argv[1]), {})) {
    const std::string name = folder.filename();
    const auto blocks = std::cref(cases[name] = ReadCase(folder));
    benchmark::RegisterBenchmark((name + "/steptape").c_str(), Steptape, blocks);
    benchmark::RegisterBenchmark((name + "/lz4").c_str(), Peer, blocks, Compress(Lz4));
    benchmark::RegisterBenchmark((name + "/blosc-bytes").c_str(), Peer, blocks, Blosc(BLOSC_SHUFFLE));
    benchmark::RegisterBenchmark((name + "/blosc-bits").c_str(), Peer, blocks, Blosc(BLOSC_BITSHUFFLE));
  }
  // NOLINTEND(clang-analyzer-cplusplus.NewDeleteLeaks)
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}
