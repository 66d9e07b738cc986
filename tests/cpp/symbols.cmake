# Fails if the kernels of an instruction set export anything but their entry point. The linker keeps one copy
# of an inline function, and might hand the AVX-512 one to a CPU that has only the baseline.
execute_process(COMMAND ${NM} --defined-only --extern-only --demangle ${OBJECT}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]*" functions "${symbols}")
list(FILTER functions EXCLUDE REGEX "__clang_call_terminate")
if(NOT functions MATCHES "^ T schuss::cpu::sweep_[^;]*$")
  message(FATAL_ERROR "${OBJECT} must export its sweep and no other function, but has:\n${symbols}")
endif()
