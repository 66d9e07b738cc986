# The builds of the CPU's loops, for the library's own rules and for users' rules alike.
# A fused multiply-add rounds once where the baseline rounds twice, so none may be formed.
set(schuss_arithmetic_flags -ffp-contract=off -fno-math-errno)
set(schuss_instruction_sets baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND schuss_instruction_sets avx2 avx512)
endif()
# Without -fno-trapping-math, GCC cannot take the tests of a rule's options out of its loop.
set(schuss_flags_baseline ${schuss_arithmetic_flags} -fno-trapping-math)
set(schuss_flags_avx2 ${schuss_flags_baseline} -mavx2 -mbmi2 -mfma -mf16c)
set(schuss_flags_avx512 ${schuss_flags_baseline} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
