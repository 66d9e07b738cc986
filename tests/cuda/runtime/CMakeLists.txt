# The emulated driver once more, with a stand-in for the CUDA runtime, to be preloaded under torch: see ../emulate.
add_library(emulated_runtime SHARED runtime.cpp kernels.cpp ../driver.cpp ../cubin.cpp ../grid.cpp)
set_target_properties(emulated_runtime PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default
  UNITY_BUILD OFF)
target_compile_options(emulated_runtime PRIVATE -O1 -fno-strict-aliasing -fcf-protection=none)
target_include_directories(emulated_runtime PRIVATE ..)
# The runtime's header needs one that only triton's wheel has.
target_compile_options(emulated_runtime PRIVATE -idirafter ${Python_SITELIB}/triton/backends/nvidia/include)
target_link_libraries(emulated_runtime PRIVATE ${CMAKE_DL_LIBS})

set(host_kernels ${CMAKE_CURRENT_BINARY_DIR}/kernels)
target_compile_definitions(emulated_runtime PRIVATE
  HOST_COMPILER="${CMAKE_CXX_COMPILER}" HOST_KERNELS="${host_kernels}" SOURCE_ROOT="${PROJECT_SOURCE_DIR}")
# kernels.cpp includes the device code, so a change to that ends here.
add_custom_command(TARGET emulated_runtime POST_BUILD COMMAND ${CMAKE_COMMAND} -E rm -rf ${host_kernels})

# torch imports the plugins that it finds on the path.
set(plugin ${CMAKE_CURRENT_BINARY_DIR}/emulated_gpu-0.dist-info)
file(WRITE ${plugin}/METADATA "Metadata-Version: 2.1\nName: emulated_gpu\nVersion: 0\n")
file(WRITE ${plugin}/entry_points.txt "[torch.backends]\nemulated_gpu = emulated_gpu:install\n")
