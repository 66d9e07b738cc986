# `cmake --install` gives a package for find_package(schuss), with the target schuss::schuss.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/schuss)
write_basic_package_version_file(schuss-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS schuss EXPORT schuss-targets)
install(DIRECTORY include/schuss DESTINATION include)
install(DIRECTORY src/ DESTINATION include/schuss/engine FILES_MATCHING PATTERN *.h)  # for schuss_add_rule
install(EXPORT schuss-targets NAMESPACE schuss:: DESTINATION ${package_dir})
install(FILES cmake/schuss-config.cmake cmake/add_rule.cmake cmake/instruction_sets.cmake
  ${PROJECT_BINARY_DIR}/schuss-config-version.cmake DESTINATION ${package_dir})
