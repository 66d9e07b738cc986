/// `with Uninterrupted():` puts Ctrl-C off until the block has ended.
#include <pthread.h>

#include <atomic>
#include <csignal>

#include "module.h"

namespace schuss::python {
namespace {

namespace nb = nanobind;

unsigned long main_thread = 0;
struct sigaction usual = {};
std::atomic<bool> holding = false;
std::atomic<bool> arrived = false;

void pass_on() {
  if (!holding && arrived.exchange(false)) static_cast<void>(std::raise(SIGINT));
}

/// It may run on any thread, so the block may end meanwhile.
void note(int /*signal*/) {
  arrived = true;
  pass_on();
}

void stop_holding() {
  sigaction(SIGINT, &usual, nullptr);
  holding = false;
  pass_on();
}

/// Python's `signal.signal` could do this too, but is slow beside a small step, and cannot put back a handler
/// that C code has installed.
class Uninterrupted {
 public:
  void enter() {
    // Python raises KeyboardInterrupt in its main thread only.
    if (PyThread_get_thread_ident() != main_thread || holding) return;
    struct sigaction own = {};
    own.sa_handler = note;
    own.sa_flags = SA_RESTART;
    holding = true;
    sigaction(SIGINT, &own, &usual);
    // One that came just before would be raised inside the block.
    const bool too_late = PyErr_CheckSignals() != 0;
    outermost_ = !too_late && usual.sa_handler != SIG_DFL && usual.sa_handler != SIG_IGN;
    if (!outermost_) stop_holding();
    if (too_late) throw nb::python_error();
  }

  void exit(const nb::args& /*exception*/) const {
    if (!outermost_) return;
    stop_holding();
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }

 private:
  bool outermost_ = false;
};

}  // namespace

void bind_interrupts(nb::module_& module) {
  main_thread =
      nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  pthread_atfork(nullptr, nullptr, [] {
    main_thread = PyThread_get_thread_ident();
    arrived = false;
    if (holding) stop_holding();
  });
  nb::class_<Uninterrupted>(module, "Uninterrupted")
      .def(nb::init<>())
      .def("__enter__", &Uninterrupted::enter)
      .def("__exit__", &Uninterrupted::exit);
}

}  // namespace schuss::python
