/// Minimises the distance to a point with the rule of signum.h, which the library has never heard of.
#include <schuss/optimizer.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <vector>

int main() try {
  constexpr int kSize = 1000;
  std::vector<float> weight(kSize);
  std::vector<float> grad(kSize);
  const std::vector<schuss::Parameter> parameters = {
      {.weight = {weight.data(), {kSize}}, .grad = schuss::TensorView{grad.data(), {kSize}}}};
  const schuss::Dict schedule = {{"name", "cosine"}, {"total_steps", 300}};
  const std::vector<schuss::Group> groups = {{{{"rule", "signum"},
                                               {"lr", 0.02},
                                               {"momentum", 0.5},
                                               {"max_grad_norm", 1.0},
                                               {"schedule", schedule}}}};

  schuss::HeapAllocator state;
  schuss::Optimizer optimizer(state);
  for (int step = 0; step < 300; ++step) {
    for (int i = 0; i < kSize; ++i) grad[i] = weight[i] - std::sin(float(i));
    optimizer.step(groups, parameters);
  }
  const auto [lowest, highest] = std::ranges::minmax(grad);
  const float error = std::max(-lowest, highest);
  std::cout << "The largest error is " << error << ".\n";
  return error < 0.01F ? 0 : 1;
} catch (const schuss::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
