# schuss_add_rule(<target> HEADER <file> TYPE <struct>)
#
# Builds the pointwise rule <struct> into an executable or a shared library, which registers it when it is
# loaded. The CPU's loops are compiled now, for each instruction set. The header's text is kept for NVRTC.
function(schuss_add_rule target)
  cmake_parse_arguments(PARSE_ARGV 1 rule "" "HEADER;TYPE" "")
  get_target_property(kind ${target} TYPE)
  if(NOT rule_HEADER OR NOT rule_TYPE OR rule_UNPARSED_ARGUMENTS OR kind STREQUAL STATIC_LIBRARY)
    message(FATAL_ERROR "Call schuss_add_rule(<target> HEADER <file> TYPE <struct>) for an executable or a "
      "shared library. The linker would drop the rule from a static one.")
  endif()
  include(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/instruction_sets.cmake)
  get_target_property(includes schuss::schuss INTERFACE_INCLUDE_DIRECTORIES)
  list(GET includes 0 engine_headers)
  string(APPEND engine_headers /schuss/engine)
  file(REAL_PATH ${rule_HEADER} header)
  file(READ ${header} text)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
  string(MAKE_C_IDENTIFIER ${rule_TYPE} id)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/${target}_${id})

  set(declarations "")
  set(modules "")
  foreach(build IN LISTS schuss_instruction_sets)
    set(declaration "extern const schuss::cpu::RuleModule schuss_${id}_${build}")
    file(CONFIGURE OUTPUT ${stem}_${build}.cpp @ONLY CONTENT [[
#include "cpu/rule_loops.h"
#include "@header@"
@declaration@ = schuss::cpu::module_of<@rule_TYPE@, schuss::cpu::kDirectLoops>();
]])
    set_source_files_properties(${stem}_${build}.cpp TARGET_DIRECTORY ${target} PROPERTIES
      COMPILE_OPTIONS "${schuss_flags_${build}}" INCLUDE_DIRECTORIES ${engine_headers})
    target_sources(${target} PRIVATE ${stem}_${build}.cpp)
    string(APPEND declarations "${declaration};\n")
    string(APPEND modules "{\"${build}\", &schuss_${id}_${build}}, ")
  endforeach()

  file(CONFIGURE OUTPUT ${stem}.cpp @ONLY CONTENT [[
#include "cpu/rule_module.h"
#include "recipe/user_rules.h"
#include "registry/describe.h"
#include "@header@"
@declarations@
static const bool kRegistered = (schuss::register_header_rule(
    schuss::describe_rule<@rule_TYPE@>(0), "@header@", {"@rule_TYPE@", R"schuss(@text@)schuss", {@modules@}}), true);
]])
  set_source_files_properties(${stem}.cpp TARGET_DIRECTORY ${target} PROPERTIES
    INCLUDE_DIRECTORIES ${engine_headers})
  target_sources(${target} PRIVATE ${stem}.cpp)
endfunction()
