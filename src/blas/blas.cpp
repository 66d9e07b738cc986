#include "schuss/blas.h"

#include <dlfcn.h>

#include <cmath>
#include <vector>

#include "blas/elements.h"
#include "schuss/value.h"

namespace schuss {
namespace blas {
namespace {

/// Fortran takes everything by address, and the length of each text at the end.
using Int = const int*;
using Gemm = void (*)(const char*, const char*, Int, Int, Int, const float*, const float*, Int, const float*,
                      Int, const float*, float*, Int, std::size_t, std::size_t);
template <class T>
using Syevd = void (*)(const char*, const char*, Int, T*, Int, T*, T*, Int, int*, Int, int*, std::size_t,
                       std::size_t);
using Geqrf = void (*)(Int, Int, float*, Int, float*, float*, Int, int*);
using Orgqr = void (*)(Int, Int, Int, float*, Int, const float*, float*, Int, int*);

/// Memory for values of this shape. A matrix is stored by columns, as LAPACK wants it.
template <class T>
struct Buffer : Array {
  explicit Buffer(const Shape& shape)
      : Array(Array::of({nullptr, shape, sizeof(T) == 4 ? DType::float32 : DType::float64})),
        values(shape.elements()) {
    data = values.data();
    if (shape.size() == 2) strides = {1, shape[0]};
  }
  Buffer(const Buffer&) = delete;

  std::vector<T> values;
};

/// One matrix of a stack, of which a single one is repeated.
Array matrix_of(const Array& x, i64 number) {
  if (x.shape.size() == 2) return x;
  const i64 offset = x.shape[0] > 1 ? number * x.strides[0] : 0;
  return {static_cast<char*>(x.data) + offset * size_of(x.dtype),
          {x.shape[1], x.shape[2]},
          {x.strides[1], x.strides[2]},
          x.dtype};
}

Array transposed(const Array& x) {
  return {x.data, {x.shape[1], x.shape[0]}, {x.strides[1], x.strides[0]}, x.dtype};
}

/// How BLAS has to be told about a matrix.
struct Storage {
  explicit Storage(const Array& x)
      : by_columns((x.shape[0] == 1 || x.strides[0] == 1) && (x.shape[1] == 1 || x.strides[1] >= x.shape[0])),
        leading(int(by_columns ? greater(x.strides[1], x.shape[0]) : greater(x.strides[0], x.shape[1]))) {}

  [[nodiscard]] const char* letter() const { return by_columns ? "N" : "T"; }

  bool by_columns;
  int leading;
};

class Blas final : public LinearAlgebra {
 public:
  Blas(const std::string& library, const std::string& prefix) {
    // It stays loaded: such libraries start threads of their own.
    void* handle = dlopen(library.c_str(), RTLD_NOW);
    if (handle == nullptr) {
      throw Error("LAPACK cannot be loaded (" + std::string(dlerror()) +
                  "). Install OpenBLAS, or pass its path.");
    }
    const auto resolve = [&]<class Routine>(Routine& routine, const char* name) {
      routine = reinterpret_cast<Routine>(dlsym(handle, (prefix + name).c_str()));
      if (routine == nullptr)
        throw Error("'" + library + "' lacks " + prefix + name + ". Pass a LAPACK library, and its prefix.");
    };
    resolve(sgemm_, "sgemm_");
    resolve(ssyevd_, "ssyevd_");
    resolve(dsyevd_, "dsyevd_");
    resolve(sgeqrf_, "sgeqrf_");
    resolve(sorgqr_, "sorgqr_");
  }

  void fill(const Array& out, double value) override {
    for_each<1>(out.shape, {&out}, [&](i64 i) { store(out, i, value); });
  }

  void mix(const Array& out, double keep, const Array& x, double take) override {
    for_each<2>(out.shape, {&out, &x}, [&](i64 i, i64 j) {
      store(out, i, (keep != 0 ? keep * load(out, i) : 0) + take * load(x, j));
    });
  }

  void apply(Operation operation, const Array& out, const Array& x,
             const std::variant<Array, double>& y) override {
    const Array* array = std::get_if<Array>(&y);
    const double number = array != nullptr ? 0 : std::get<double>(y);
    for_each<3>(out.shape, {&out, &x, array != nullptr ? array : &x}, [&](i64 i, i64 j, i64 k) {
      store(out, i, result(operation, load(x, j), array != nullptr ? load(*array, k) : number));
    });
  }

  void norm(const Array& out, const Array& x) override {
    Buffer<double> squares(out.shape);
    for_each<2>(x.shape, {&squares, &x}, [&](i64 i, i64 j) { squares.values[i] += load(x, j) * load(x, j); });
    apply(Operation::power, out, squares, 0.5);
  }

  void select(const Array& out, const Array& x, std::size_t dimension,
              std::span<const std::int64_t> order) override {
    const auto at = [&](Array array, i64 position) {
      array.data =
          static_cast<char*>(array.data) + position * array.strides[dimension] * size_of(array.dtype);
      array.shape[dimension] = 1;
      return array;
    };
    for (i64 i = 0; i < std::ssize(order); ++i) mix(at(out, i), 0, at(x, order[i]), 1);
  }

  void multiply(const Array& out, double keep, const Array& a, const Array& b, double take) override {
    for (i64 i = 0; i < (out.shape.size() == 2 ? 1 : out.shape[0]); ++i) {
      const Array matrices[] = {matrix_of(out, i), matrix_of(a, i), matrix_of(b, i)};
      if (out.dtype == DType::float32) {
        gemm(matrices[0], float(keep), matrices[1], matrices[2], float(take));
        continue;
      }
      const Buffer<float> wide[] = {Buffer<float>(matrices[0].shape), Buffer<float>(matrices[1].shape),
                                    Buffer<float>(matrices[2].shape)};
      for (int k = keep != 0 ? 0 : 1; k < 3; ++k) mix(wide[k], 0, matrices[k], 1);
      gemm(wide[0], float(keep), wide[1], wide[2], float(take));
      mix(matrices[0], 0, wide[0], 1);
    }
  }

  bool eigh(const Array& values, const Array& vectors, const Array& a) override {
    return a.dtype == DType::float32 ? syevd(ssyevd_, values, vectors, a)
                                     : syevd(dsyevd_, values, vectors, a);
  }

  void qr(const Array& out, const Array& a) override {
    const auto m = int(a.shape[0]);
    const auto n = int(a.shape[1]);
    Buffer<float> q(a.shape);
    mix(q, 0, a, 1);
    const int room = 64 * n;  // The routines work in blocks of up to 64 columns.
    std::vector<float> reflectors(n);
    std::vector<float> work(room);
    int status = 0;
    sgeqrf_(&m, &n, q.values.data(), &m, reflectors.data(), work.data(), &room, &status);
    sorgqr_(&m, &n, &n, q.values.data(), &m, reflectors.data(), work.data(), &room, &status);
    mix(out, 0, q, 1);
  }

 private:
  static double result(Operation operation, double x, double y) {
    switch (operation) {
      case Operation::add:
        return x + y;
      case Operation::multiply:
        return x * y;
      case Operation::divide:
        return x / y;
      case Operation::maximum:
        return greater(x, y);
      default:
        return std::pow(x, y);
    }
  }

  void gemm(const Array& out, float keep, const Array& a, const Array& b, float take) const {
    if (!Storage(out).by_columns) return gemm(transposed(out), keep, transposed(b), transposed(a), take);
    const int extents[] = {int(out.shape[0]), int(out.shape[1]), int(a.shape[1])};
    const Storage storages[] = {Storage(a), Storage(b), Storage(out)};
    sgemm_(storages[0].letter(), storages[1].letter(), &extents[0], &extents[1], &extents[2], &take,
           static_cast<const float*>(a.data), &storages[0].leading, static_cast<const float*>(b.data),
           &storages[1].leading, &keep, static_cast<float*>(out.data), &storages[2].leading, 1, 1);
  }

  template <class T>
  bool syevd(Syevd<T> routine, const Array& values, const Array& vectors, const Array& a) {
    const auto n = int(a.shape[0]);
    if (2 * i64(n) * (n + 4) > 0x7fffffff) return false;  // Its working memory is counted in 32 bits.
    Buffer<T> matrix(a.shape);
    Buffer<T> found(values.shape);
    mix(matrix, 0, a, 1);
    const int room = 1 + 6 * n + 2 * n * n;
    const int integer_room = 3 + 5 * n;
    std::vector<T> work(room);
    std::vector<int> integers(integer_room);
    int status = 0;
    routine("V", "L", &n, matrix.values.data(), &n, found.values.data(), work.data(), &room, integers.data(),
            &integer_room, &status, 1, 1);
    mix(values, 0, found, 1);
    mix(vectors, 0, matrix, 1);
    return status == 0;
  }

  Gemm sgemm_ = nullptr;
  Syevd<float> ssyevd_ = nullptr;
  Syevd<double> dsyevd_ = nullptr;
  Geqrf sgeqrf_ = nullptr;
  Orgqr sorgqr_ = nullptr;
};

}  // namespace
}  // namespace blas

std::unique_ptr<LinearAlgebra> load_blas(const std::string& library, const std::string& prefix) {
  return std::make_unique<blas::Blas>(library, prefix);
}

}  // namespace schuss
