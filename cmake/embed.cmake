# Writes OUTPUT, a C++ file that holds the text of HEADERS (relative to ROOT) for NVRTC to include.
set(entries "")
foreach(header IN LISTS HEADERS)
  file(READ ${ROOT}/${header} text)
  string(APPEND entries "{\"${header}\", R\"schuss(${text})schuss\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"cuda/compiler.h\"
std::span<const schuss::cuda::Header> schuss::cuda::embedded_headers() {
static constexpr Header kHeaders[] = {${entries}};
return kHeaders;
}
")
