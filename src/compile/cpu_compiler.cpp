#include "compile/cpu_compiler.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <vector>

#include "compile/cache.h"
#include "schuss/value.h"

namespace schuss::compile {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

constexpr const char* kFlags = "-std=c++20 -O3 -shared -fPIC -fvisibility=hidden -fno-exceptions -w ";

Words split(const std::string& text, char separator) {
  Words words;
  std::istringstream stream(text);
  for (std::string word; std::getline(stream, word, separator);) {
    if (!word.empty()) words.push_back(word);
  }
  return words;
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// The command, with the program's path first. Empty if there is none.
Words find_compiler() {
  const Words chosen = split(environment("CXX"), ' ');
  for (Words command :
       chosen.empty() ? std::vector<Words>{{"c++"}, {"g++"}, {"clang++"}} : std::vector<Words>(1, chosen)) {
    const bool is_path = command[0].find('/') != std::string::npos;
    for (const std::string& folder : is_path ? Words{"."} : split(environment("PATH"), ':')) {
      const fs::path program = fs::path(folder) / command[0];
      if (access(program.c_str(), X_OK) != 0 || fs::is_directory(program)) continue;
      command[0] = program;
      return command;
    }
  }
  return {};
}

u64 identity_of(const Words& compiler) {
  u64 state = digest(std::to_string(fs::file_size(compiler[0])) + " " +
                     std::to_string(fs::last_write_time(compiler[0]).time_since_epoch().count()));
  for (const std::string& word : compiler) state = digest(word, state);
  return state;
}

/// Whoever can write there can run code in this process, so the folder must be this user's alone. Empty if
/// there is no such folder.
fs::path private_cache() {
  if (cache_directory().empty()) return {};
  const fs::path folder = cache_directory() / ("rules-" + std::to_string(geteuid()));
  std::error_code failure;
  fs::create_directories(folder.parent_path(), failure);
  mkdir(folder.c_str(), S_IRWXU);
  struct stat status = {};
  const bool is_private = lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
                          status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
  return is_private ? folder : fs::path();
}

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::error_code failure;
    std::string name = fs::temp_directory_path(failure) / "schuss-XXXXXX";
    if (failure || mkdtemp(name.data()) == nullptr)
      throw Error("no temporary folder could be made. Set TMPDIR to a folder that can be written.");
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code failure;
    fs::remove_all(path_, failure);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

/// Returns whether the command has ended well. No shell is involved.
bool run(Words command, const fs::path& log) {
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT,
                                   S_IRUSR | S_IWUSR);
  pid_t child = 0;
  const int failure = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  while (failure == 0 && waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return failure == 0 && status == 0;
}

/// Returns the library's file.
fs::path build(Words command, const std::string& source, const std::string& flags, const fs::path& folder) {
  fs::path library = folder / "module.so";
  for (const Header& header : embedded_headers()) write_file(folder / header.name, header.text);
  write_file(folder / "module.cpp", source);
  std::string compiler;
  for (const std::string& word : command) compiler += (compiler.empty() ? "" : " ") + word;
  for (const std::string& flag : split(flags, ' ')) command.push_back(flag);
  command.insert(command.end(), {"-I", folder, folder / "module.cpp", "-o", library});
  if (run(command, folder / "log") && fs::exists(library)) return library;
  throw Error("'" + compiler + "' has failed. Set CXX to a C++20 compiler, such as g++ 11 or clang++ 14.\n" +
              read_file(folder / "log").substr(0, 2000));
}

const void* open(const fs::path& library, const char* symbol) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (const void* address = handle != nullptr ? dlsym(handle, symbol) : nullptr) return address;
  throw Error(dlerror() + std::string(". Set SCHUSS_CACHE_DIR to a folder from which code may run."));
}

}  // namespace

const void* load_symbol(const std::string& source, const std::string& flags, const char* symbol) {
  const std::string all_flags = kFlags + flags;
  const std::string stem = hex(digest(source, digest(all_flags, headers_digest())));
  const fs::path cache = private_cache();
  const Words compiler = find_compiler();
  if (compiler.empty()) {
    std::error_code failure;
    for (const fs::directory_entry& entry : fs::directory_iterator(cache, failure)) {
      const fs::path& file = entry.path();
      const bool matches = file.filename().string().starts_with(stem) && file.extension() == ".so";
      if (matches && !read_cached(file).empty()) return open(file, symbol);
    }
    const std::string chosen = environment("CXX");
    throw Error((chosen.empty() ? "there is no C++ compiler on the PATH"
                                : "CXX is '" + chosen + "', which is no program") +
                ". Install g++, or set CXX to a C++20 compiler.");
  }
  const fs::path cached = cache / (stem + "-" + hex(identity_of(compiler)) + ".so");
  if (!cache.empty() && !read_cached(cached).empty()) return open(cached, symbol);
  const TemporaryFolder folder;
  const fs::path library = build(compiler, source, all_flags, folder.path());
  return open(!cache.empty() && write_cached(cached, read_file(library)) ? cached : library, symbol);
}

}  // namespace schuss::compile
