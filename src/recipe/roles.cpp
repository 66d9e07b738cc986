#include "recipe/roles.h"

#include <algorithm>
#include <cctype>

namespace schuss {
namespace {

bool class_ends_with(const ParameterInfo& parameter, std::string_view word) {
  return std::ranges::any_of(parameter.module_classes,
                             [&](const std::string& name) { return name.ends_with(word); });
}

/// "Norm" as a word of its own: BatchNorm2d and RMSNormGated, but not NormalizedLinear.
bool mentions_norm(std::string_view name) {
  const std::size_t at = name.rfind("Norm");
  if (at == std::string_view::npos) return false;
  return at + 4 == name.size() || std::islower(static_cast<unsigned char>(name[at + 4])) == 0;
}

bool is_norm(const ParameterInfo& parameter) {
  // A fused layer such as LayerNormLinear also owns a matrix, while a gain for each head is 2-D too.
  if (parameter.shape.size() >= 2) return class_ends_with(parameter, "Norm");
  return std::ranges::any_of(parameter.module_classes, mentions_norm);
}

bool is_embedding(const ParameterInfo& parameter) {
  return class_ends_with(parameter, "Embedding") || class_ends_with(parameter, "Embeddings") ||
         class_ends_with(parameter, "EmbeddingBag");
}

std::optional<std::string> lies_under(const Names& path, const Names& names) {
  const auto part = std::ranges::find_first_of(path, names);
  if (part == path.end()) return std::nullopt;
  return "its name has the part '" + std::string(*part) + "'";
}

std::string owned_by(const ParameterInfo& parameter, const std::string& kind) {
  return "its module, of the class " + parameter.module_classes[0] + ", is " + kind;
}

/// The path of the layer that a parameter belongs to, less the modules that peft puts below a layer.
Names layer_of(const Names& path) {
  static const Names of_peft{"base_layer", "modules_to_save", "original_module", "lora_A", "lora_B"};
  return {path.begin(), std::find_first_of(path.begin(), path.end() - 1, of_peft.begin(), of_peft.end())};
}

std::optional<std::string> why_head(const ParameterInfo& parameter, const Names& path) {
  static const Names certain{"lm_head", "output_layer", "embed_out", "unembed"};
  static const Names outside_layers{"head", "output", "ff_out"};
  // The heads of transformers' classifiers, of which some have two layers.
  static const Names of_tasks{"score", "classifier", "classification_head", "qa_outputs"};
  if (parameter.in_output_head) return "the model names its module as the output embedding";
  if (auto reason = lies_under(path, certain)) return reason;
  const Names layer = layer_of(path);
  if (layer.empty()) return std::nullopt;
  // Layers use those names too. A number at the very start is a pipeline chunk's, not a layer's.
  const bool is_numbered = std::any_of(layer.begin() + 1, layer.end(), [](std::string_view part) {
    return part.find_first_not_of("0123456789") == std::string_view::npos;
  });
  if (is_numbered) return std::nullopt;
  if (!contains(outside_layers, layer.back())) return lies_under(layer, of_tasks);
  return "its module is named '" + std::string(layer.back()) + "' and is in no numbered layer";
}

std::optional<std::string> why_expert(const ParameterInfo& parameter, const Names& path) {
  static const Names names{"experts", "local_experts", "deepspeed_experts", "expert_weights"};
  if (parameter.expert_group) return "it is marked with allreduce = False";
  if (class_ends_with(parameter, "Experts")) return owned_by(parameter, "a set of experts");
  return lies_under(path, names);
}

bool has_any(std::string_view text, const Names& pieces) {
  const std::string lower = lowercase(std::string(text));
  return std::ranges::any_of(pieces, [&](std::string_view piece) { return lower.find(piece) != lower.npos; });
}

FoundRole role_of(const ParameterInfo& parameter) {
  if (parameter.role) return {*parameter.role, "the trainer states it"};
  const Names path = components(parameter.name);
  if (path.back().ends_with("bias")) return {Role::bias, "its name ends in 'bias'"};
  if (path.back().starts_with("bias_")) return {Role::bias, "its name starts with 'bias_'"};
  if (is_norm(parameter)) return {Role::norm, owned_by(parameter, "a normalisation layer")};
  if (is_embedding(parameter)) return {Role::embedding, owned_by(parameter, "an embedding")};
  if (parameter.shape.size() < 2) return {Role::vector, "it has fewer than two dimensions"};
  if (const auto reason = why_head(parameter, path)) return {Role::lm_head, *reason};
  if (const auto reason = why_expert(parameter, path)) return {Role::expert, *reason};
  return {Role::matrix, "it has two or more dimensions and fits no other role"};
}

}  // namespace

const Names& role_names() {
  static const Names names{"matrix", "embedding", "lm_head", "norm", "bias", "vector", "expert"};
  return names;
}

std::string_view name_of(Role role) { return role_names()[static_cast<std::size_t>(role)]; }

std::vector<FoundRole> roles_of(std::span<const ParameterInfo> parameters) {
  std::vector<FoundRole> roles;
  roles.reserve(parameters.size());
  for (const ParameterInfo& parameter : parameters) {
    FoundRole found = role_of(parameter);
    if (parameter.tied_to && *parameter.tied_to >= roles.size()) {
      throw Error("'" + parameter.name + "' is tied to a later parameter. Give the position of the first.");
    }
    // A head may be registered before the embedding that it shares.
    if (parameter.tied_to && found.role == Role::embedding && roles[*parameter.tied_to].role != found.role)
      roles[*parameter.tied_to] = {found.role, "it is tied to the embedding '" + parameter.name + "'"};
    roles.push_back(std::move(found));
  }
  return roles;
}

MatrixForm matrix_form(const ParameterInfo& parameter, Role role) {
  const Shape& shape = parameter.shape;
  if ((role != Role::matrix && role != Role::expert) || shape.size() < 2) return MatrixForm::none;
  const auto is_a = [&](std::string_view name) { return class_ends_with(parameter, name); };
  if (shape.size() == 2) {
    // Hugging Face's Conv1D is a linear layer that stores its inputs first.
    return std::min(shape[0], shape[1]) < 2 ? MatrixForm::none
           : is_a("Conv1D")                 ? MatrixForm::transposed
                                            : MatrixForm::plain;
  }
  if (role == Role::expert) {
    // Hugging Face's experts are [experts, outputs, inputs], except these.
    static const Names inputs_first{"GptOssExperts", "Llama4TextExperts", "AriaExperts", "ErgoExperts",
                                    "OpenAIPrivacyFilterExperts"};
    return std::ranges::any_of(inputs_first, is_a) ? MatrixForm::transposed_stack : MatrixForm::stack;
  }
  return is_a("_ConvNd") || is_a("Conv1d") || is_a("Conv2d") || is_a("Conv3d") ? MatrixForm::kernel
                                                                               : MatrixForm::none;
}

Stack as_stack(const ParameterInfo& parameter, Role role) {
  const Shape& shape = parameter.shape;
  if (role != Role::matrix || shape.size() < 3 || matrix_form(parameter, role) != MatrixForm::none)
    return Stack::no;
  const Names path = components(parameter.name);
  // In a ParameterList, and for a layer's "weight", the name before the last one says what it is.
  const bool is_anonymous =
      path.back() == "weight" || path.back().find_first_not_of("0123456789") == path.back().npos;
  const std::string_view name = path[path.size() - (is_anonymous && path.size() > 1 ? 2 : 1)];
  static const Names tables{"pos", "emb", "token", "table", "codebook", "prompt", "latents", "queries"};
  if (has_any(name, tables) || std::ranges::count_if(shape, [](auto n) { return n > 1; }) < 2)
    return Stack::no;
  if (shape.size() > 3 || std::ranges::min(shape) < 2 || parameter.module_classes.empty())
    return Stack::perhaps;

  // A first dimension that is not the shortest may be the inputs, as in [width, heads, head size].
  const bool is_count = shape[0] < std::min(shape[1], shape[2]);
  const std::string& module = parameter.module_classes[0];
  const bool is_experts = has_any(name, {"expert"}) || has_any(module, {"expert", "moe", "grouped"});
  const bool is_layer = shape[1] == shape[2] || has_any(name, {"qkv", "proj", "bank"});
  return (is_count && (is_layer || is_experts)) || has_any(name, {"expert"}) ? Stack::clearly
                                                                             : Stack::perhaps;
}

Names components(std::string_view name) {
  Names parts;
  for (std::size_t dot = 0; dot != std::string_view::npos; name.remove_prefix(dot + 1)) {
    dot = name.find('.');
    parts.push_back(name.substr(0, dot));
  }
  return parts;
}

}  // namespace schuss
