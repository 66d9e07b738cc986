#include "step/backend.h"

#include "schuss/value.h"

namespace schuss {

std::unique_ptr<Backend> make_cuda_backend(int device) {
  throw Error("a parameter is on cuda:" + std::to_string(device) +
              ", but this build runs on the CPU only. Move it.");
}

}  // namespace schuss
