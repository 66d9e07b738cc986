/// Reads torch's `param_groups`, which may hold anything else beside the engine's options.
#pragma once

#include <vector>

#include "schuss/optimizer.h"
#include "tensors.h"

namespace schuss::python {

/// Converts only the values that may differ from those it last saw.
class GroupReader {
 public:
  /// `rule` serves for groups that name none.
  explicit GroupReader(std::string rule) : rule_(std::move(rule)) {}

  const std::vector<Group>& read(const nb::list& groups);

 private:
  struct Item {
    nb::object key;
    bool is_option;
    nb::object value = {};  ///< Only if it is immutable.
  };

  /// Returns false if the keys are not those of `items`.
  static bool refresh(const nb::dict& entries, std::vector<Item>& items, Group& group);

  std::string rule_;
  std::vector<Group> groups_;
  std::vector<std::vector<Item>> items_;
};

Options read_group(nb::handle group, const std::string& rule);

/// Differs if any parameter is another object, or has another class or `requires_grad`.
nb::bytes signature(const nb::list& groups);

}  // namespace schuss::python
