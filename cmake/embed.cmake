# Writes OUTPUT, a C++ file that holds the text of HEADERS (relative to ROOT) for compilers to include at run time.
set(entries "")
foreach(header IN LISTS HEADERS)
  file(READ ${ROOT}/${header} text)
  string(APPEND entries "{\"${header}\", R\"schuss(${text})schuss\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"compile/cache.h\"
std::span<const schuss::compile::Header> schuss::compile::embedded_headers() {
static constexpr Header kHeaders[] = {${entries}};
return kHeaders;
}
")
