/// Trains a character-level language model until it can recite a sentence. It needs only schuss.
#include <schuss/optimizer.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <map>
#include <string>
#include <vector>

namespace {

constexpr int kLetters = 27;  // a to z, and the space
constexpr int kContext = 10;
using Logits = std::array<float, kLetters>;

int token(char letter) { return letter == ' ' ? kLetters - 1 : letter - 'a'; }
char letter(long token) { return token == kLetters - 1 ? ' ' : static_cast<char>('a' + token); }

/// Each of the last few letters picks a row of `table`. The rows and `bias` add up to the next one's logits.
struct Model {
  std::vector<float> table = std::vector<float>(kContext * kLetters * kLetters);
  Logits bias = {};

  static int row(const char* context, int place) {
    return (place * kLetters + token(context[place])) * kLetters;
  }

  [[nodiscard]] Logits logits(const char* context) const {
    Logits sum = bias;
    for (int place = 0; place < kContext; ++place) {
      for (int i = 0; i < kLetters; ++i) sum[i] += table[row(context, place) + i];
    }
    return sum;
  }
};

/// Returns the mean cross-entropy over `text`, and overwrites `grad` with its gradient.
float backward(const Model& model, const std::string& text, Model& grad) {
  std::ranges::fill(grad.table, 0);
  grad.bias = {};
  const auto examples = static_cast<float>(text.size() - kContext);
  float loss = 0;
  for (std::size_t next = kContext; next < text.size(); ++next) {
    const char* context = &text[next - kContext];
    Logits odds = model.logits(context);
    float total = 0;
    for (float& value : odds) total += value = std::exp(value);
    loss -= std::log(odds[token(text[next])] / total) / examples;
    for (int i = 0; i < kLetters; ++i) {
      const float slope = (odds[i] / total - (i == token(text[next]) ? 1.0F : 0.0F)) / examples;
      grad.bias[i] += slope;
      for (int place = 0; place < kContext; ++place) grad.table[Model::row(context, place) + i] += slope;
    }
  }
  return loss;
}

void train(Model& model, const std::string& text) {
  constexpr int kSteps = 100;
  const schuss::Options decayed = {
      {"rule", "adamw"},
      {"lr", 0.1},
      {"weight_decay", 0.1},
      {"max_grad_norm", 1.0},
      {"schedule", schuss::Dict{{"name", "cosine"}, {"warmup_steps", 10}, {"total_steps", kSteps}}}};
  schuss::Options undecayed = decayed;
  undecayed["weight_decay"] = 0;
  const std::vector<schuss::Group> groups = {{decayed}, {undecayed}};

  Model grad;
  const schuss::Shape table_shape = {kContext, kLetters, kLetters};
  const std::vector<schuss::Parameter> parameters = {
      {.name = "table",
       .weight = {model.table.data(), table_shape},
       .grad = schuss::TensorView{grad.table.data(), table_shape},
       .group = 0},
      {.name = "bias",
       .weight = {model.bias.data(), {kLetters}},
       .grad = schuss::TensorView{grad.bias.data(), {kLetters}},
       .group = 1}};

  schuss::HeapAllocator state;
  schuss::Optimizer optimizer(state);
  for (int step = 1; step <= kSteps; ++step) {
    const float loss = backward(model, text, grad);
    optimizer.step(groups, parameters);
    if (const auto warning = optimizer.take_warning()) std::printf("schuss %s\n", warning->c_str());
    if (step % 20 != 1) continue;
    const schuss::Metrics all = optimizer.metrics();
    const std::map<std::string, double> metrics(all.begin(), all.end());
    std::printf("step %3d   loss %.3f   lr %.4f   gradient norm %.4f\n", step, loss, metrics.at("lr"),
                metrics.at("total_grad_norm"));
  }
}

}  // namespace

int main() {
  const std::string text = "point the skis straight down the hill and let the slope do the work";
  Model model;
  train(model, text);

  std::string written = text.substr(0, kContext);
  while (written.size() < text.size()) {
    const Logits logits = model.logits(&written[written.size() - kContext]);
    written += letter(std::ranges::max_element(logits) - logits.begin());
  }
  std::printf("It writes: %s\n", written.c_str());
}
