// A class that owns a bundle's context, its arena and a pool of threads, and reads many images at once.
#include <algorithm>
#include <iostream>
#include <map>
#include <stdexcept>
#include <thread>
#include <vector>

#include "digits.h"
#include "drawings.h"
#include "tropc_pool.h"

class Pool {
 public:
  explicit Pool(size_t wanted) : threads(tropc_pool_init(&state, wanted)) {}
  ~Pool() { tropc_pool_destroy(&state); }
  Pool(const Pool &) = delete;
  Pool &operator=(const Pool &) = delete;

  tropc_pool state;
  const size_t threads;
};

class Classifier {
 public:
  Classifier(size_t largest_batch, Pool &pool) : arena_(digits_arena_bytes(largest_batch, pool.threads)) {
    check(digits_init(&context_, arena_.data(), arena_.size(), largest_batch, pool.threads));
    check(digits_set_parallel_for(&context_, tropc_pool_run, &pool.state));
  }
  ~Classifier() { digits_destroy(&context_); }
  Classifier(const Classifier &) = delete;
  Classifier &operator=(const Classifier &) = delete;

  std::vector<int> read(const std::vector<float> &images) {
    const size_t batch = images.size() / DIGITS_INPUT0_ELEMENTS;
    std::vector<float> scores(batch * DIGITS_OUTPUT0_ELEMENTS);
    const void *inputs[] = {images.data()};
    void *outputs[] = {scores.data()};
    check(digits_invoke(&context_, batch, inputs, outputs));

    std::vector<int> digits;
    for (auto row = scores.begin(); row != scores.end(); row += DIGITS_OUTPUT0_ELEMENTS)
      digits.push_back(static_cast<int>(std::max_element(row, row + DIGITS_OUTPUT0_ELEMENTS) - row));
    return digits;
  }

 private:
  static void check(tropc_status status) {
    if (status != TROPC_OK) throw std::runtime_error(digits_status_message(status));
  }

  std::vector<unsigned char> arena_;
  digits_context context_;
};

int main() {
  const int batch = 1000;
  std::vector<float> images(batch * PIXELS);
  for (int i = 0; i < batch; i++) draw(i % DRAWINGS, &images[i * PIXELS]);

  try {
    Pool pool(std::thread::hardware_concurrency());
    Classifier classifier(batch, pool);
    std::map<int, int> counts;
    for (int digit : classifier.read(images)) counts[digit]++;
    for (const auto &count : counts) std::cout << count.second << " images show a " << count.first << "\n";
  } catch (const std::exception &error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
