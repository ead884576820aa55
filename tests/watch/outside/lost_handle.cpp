// A language binding in small: it hands out tensors as handles, which its caller must dispose of.
// The handle that requires_grad_ returns is a second one to the same tensor.
//
//     lost_handle lose|dispose STEPS

#include <ATen/core/Tensor.h>
#include <ATen/ops/randn.h>

#include <chrono>
#include <string>
#include <thread>

using Handle = at::Tensor *;

static Handle random_batch_on_the_gpu() { return new at::Tensor(at::randn({32, 1, 32, 32}).to(at::kCUDA)); }

static Handle require_grad(Handle tensor) { return new at::Tensor(tensor->requires_grad_(true)); }

int main(int, char **words)
{
    const bool loses = std::string(words[1]) == "lose";
    try {
        for (int step = std::stoi(words[2]); step > 0; step--) {
            Handle batch = random_batch_on_the_gpu();
            Handle returned = require_grad(batch);
            if (!loses)
                delete returned;
            delete batch;
            std::this_thread::sleep_for(std::chrono::milliseconds(4));
        }
    } catch (const c10::Error &error) {
        std::fprintf(stderr, "%s\n", error.what_without_backtrace());
        return 1;
    }
}
