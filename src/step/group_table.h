#pragma once

#include <span>
#include <vector>

#include "recipe/storage_layout.h"
#include "schuss/optimizer.h"

namespace schuss {

/// What the groups' options make of one step.
struct StepOutline {
  StepRecord record;
  std::vector<bool> takes_part;  ///< By group.
  int pass = 0;                  ///< Of an operation, in its rule.
};

/// The groups' options. They are compared at every step, and parsed when more than the learning rate differs.
class GroupTable {
 public:
  void read(std::span<const Group> groups);

  [[nodiscard]] std::size_t size() const { return settings_.size(); }
  [[nodiscard]] const Settings& operator[](std::size_t group) const { return *settings_[group]; }
  [[nodiscard]] std::span<const Settings* const> all() const { return settings_; }
  [[nodiscard]] const SharedSettings& shared() const { return shared_; }
  [[nodiscard]] CompiledRules compiled_rules() const { return compiled_rules_; }
  /// A number that changes whenever the group's options call for another StorageLayout. It is never 0.
  [[nodiscard]] u64 structure(std::size_t group) const { return entries_[group].structure; }

  /// Throws Error for inputs that do not go with the options. `attempts` counts the steps so far.
  [[nodiscard]] StepOutline outline(const StepInputs& inputs, i64 attempts) const;

 private:
  struct Entry {
    Options options;
    Settings settings;
    u64 structure = 0;
  };

  void parse(Entry& entry, const Options& options);
  void refuse_replaced_rules() const;
  void choose_groups(std::string_view operation, StepOutline& step) const;

  std::vector<Entry> entries_;
  std::vector<const Settings*> settings_;     ///< Empty until the entries are checked against each other.
  std::vector<const NamedRule*> user_rules_;  ///< Each definition that a group has had.
  std::vector<const RuleInfo*> compiled_rules_;
  SharedSettings shared_;
  u64 structures_ = 0;
};

}  // namespace schuss
