// Serve the bundle of examples/layer.py: requests on several threads share one packed copy of the
// weights, and each runs on its own thread with its own scratch memory.
#include <algorithm>
#include <cstdlib>
#include <future>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <vector>

#include "bundle.h"

namespace {

constexpr int M = 100, K = 256, N = 300;

void check(bundle_status status) {
    if (status != BUNDLE_OK) throw std::runtime_error(bundle_message());
}

using Memory = std::unique_ptr<void, void (*)(void *)>;
Memory aligned(size_t bytes) { return {std::aligned_alloc(64, bytes), std::free}; }

class Layer {
  public:
    Layer(std::vector<float> weights, std::vector<float> bias) : bias_(std::move(bias)) {
        const int64_t dims[] = {M, K, K, N};
        check(bundle_find_dims("matmul", dims, 4, 0, &kernel_));
        packed_ = aligned(bundle_describe(kernel_, 0)->packed_bytes);
        void *arguments[] = {nullptr, weights.data(), bias_.data(), nullptr};
        check(bundle_pack(kernel_, arguments, packed_.get(), nullptr));
    }

    std::vector<float> operator()(std::vector<float> src) {
        bundle_options options{};
        options.threads = 1;
        options.scratch_bytes = bundle_scratch_bytes(kernel_, &options);
        Memory scratch = aligned(options.scratch_bytes);
        options.scratch = scratch.get();

        std::vector<float> dst(M * N);
        void *arguments[] = {src.data(), nullptr, bias_.data(), dst.data()};
        check(bundle_run(kernel_, arguments, packed_.get(), &options));
        return dst;
    }

  private:
    const bundle_kernel *kernel_ = nullptr;
    Memory packed_{nullptr, std::free};
    std::vector<float> bias_;
};

} // namespace

int main() try {
    check(bundle_self_check());
    Layer layer(std::vector<float>(K * N, 2), std::vector<float>(N, 1));

    std::vector<std::future<bool>> requests;
    for (int i = 0; i < 8; i++)
        requests.push_back(std::async(std::launch::async, [&layer, i] {
            std::vector<float> dst = layer(std::vector<float>(M * K, i));
            return std::count(dst.begin(), dst.end(), 2 * K * i + 1) == M * N;
        }));
    int wrong = 0;
    for (auto &request : requests) wrong += !request.get();
    std::cout << wrong << " wrong of " << requests.size() << " requests\n";
    return wrong != 0;
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
