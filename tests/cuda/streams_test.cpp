/// How the host drives the GPU: launches, waits, streams, graphs and several devices.
#include <cmath>

#include "training.h"

namespace emulated {
namespace {

using testing::IsSubstring;

using Streams = Emulated;
using Graphs = Emulated;
using Devices = Emulated;

const std::vector<Shape> kShapes = {{5}, {3, 100}, {257}};

const Options kEverything = {
    {"metrics_every", 1},
    {"skip_sigma", 6},
    {"loss_scale", Dict{{"initial", 4}, {"window", 2}}},
    {"schedule", Dict{{"name", "cosine"}, {"warmup_steps", 2}, {"total_steps", 10}}}};

Counts counted(const Work& work) {
  machine().counts = {};
  work();
  return machine().counts;
}

std::string error_of(const Work& work) {
  try {
    work();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "no error";
}

TEST_F(Streams, LaunchesAndUploadsDoNotGrowWithTheNumberOfTensors) {
  for (const Case& c : cases()) {
    const auto two_steps = [&](std::size_t tensors) {
      Training t(c, {std::vector<Shape>(tensors, {2, 3})});
      t.train(1, 1);
      return counted([&] { t.train(2, 3); });
    };
    const Counts few = two_steps(1);
    const Counts many = two_steps(9);
    EXPECT_GT(few.launches, 0) << c.name;
    EXPECT_EQ(many.launches, few.launches) << c.name;
    EXPECT_LE(many.uploads, 2) << c.name;
  }
}

TEST_F(Streams, NoStepWaitsForTheGpuButMetricsDo) {
  for (const Case& c : cases()) {
    Options options = kEverything;
    options.erase("metrics_every");
    Training t(c, {{{2, 3}}}, options);
    const TensorView loss = t.memory.make(0, "loss", {}, DType::float32, kGpu);
    t.groups[0].lr = t.memory.make(0, "lr", {}, DType::float32, kGpu);
    const Counts steps = counted([&] {
      t.train(1, 2, {.loss = loss});
      EXPECT_EQ(t.optimizer.loss_scale(t.groups).device, kGpu);
      EXPECT_EQ(t.optimizer.take_warning(), std::nullopt);
    });
    EXPECT_EQ(steps.waits, 0) << c.name;
    EXPECT_GT(counted([&] { (void)t.optimizer.metrics(); }).waits, 0) << c.name;
  }
}

TEST_F(Streams, QueuedStepsKeepTheirOwnOptionsHoweverFarTheGpuLags) {
  for (const std::size_t lag : {3, 20, 1000}) {
    Training cpu(cases()[0], {kShapes, {kCpu}}, {{"metrics_every", 0}});
    Training gpu(cases()[0], {kShapes}, {{"metrics_every", 0}});
    for (Training* t : {&cpu, &gpu}) {
      // More steps than the other tests leave staging buffers behind.
      for (unsigned step = 1; step <= 60; ++step) {
        t->groups[0].options["lr"] = 0.1 / step;
        t->train(step, step);
        machine().gpus[0].run(lag);
      }
    }
    expect_same_tensors(cpu, gpu);
  }
}

TEST_F(Streams, ALongRunPinsNoMoreMemoryAndLoadsNoMoreKernels) {
  Training t(cases()[0], {{{5}}}, {{"metrics_every", 0}});
  const auto steps = [&](unsigned count) {
    for (unsigned step = 1; step <= count; ++step) {
      t.train(step, step);
      wait_for_gpus();
    }
  };
  steps(1);
  const Counts later = counted([&] { steps(200); });
  EXPECT_EQ(later.events, 0);
  EXPECT_EQ(later.modules, 0);
}

TEST_F(Streams, EachStepGoesOnTheStreamThatIsCurrentThen) {
  Training cpu(cases()[0], {kShapes, {kCpu}}, kEverything);
  Training gpu(cases()[0], {kShapes}, kEverything);
  static char sides[3];
  for (Training* t : {&cpu, &gpu}) {
    machine().gpus[0].stream = nullptr;
    t->train(1, 1);
    machine().gpus[0].stream = &sides[0];
    t->train(2, 2);
    machine().gpus[0].stream = &sides[1];
    t->optimizer.restore(t->groups, t->optimizer.progress(t->groups));
    machine().gpus[0].stream = &sides[2];
    t->train(3, 3);
  }
  expect_same_tensors(cpu, gpu);
  machine().gpus[0].stream = &sides[0];
  expect_same_metrics(cpu, gpu);
}

TEST_F(Streams, MetricsWaitForTheWholeGpuOnlyIfTheStepMayBeOnAnotherStream) {
  Training t(cases()[0], {kShapes}, {{"capturable", true}, {"metrics_every", 0}});
  const auto device_waits = [&] { return counted([&] { (void)t.optimizer.metrics(); }).device_waits; };
  t.train(1, 1);
  EXPECT_EQ(device_waits(), 0);
  t.train(2, 2);
  static char side;
  machine().gpus[0].stream = &side;
  EXPECT_EQ(device_waits(), 1);
  capture([&] { t.step(); });
  for (int replay = 0; replay < 2; ++replay) EXPECT_GT(device_waits(), 0);
}

TEST_F(Streams, ASkipIsReportedOnceTheGpuHasGotThere) {
  Training t(cases()[0], {kShapes});
  t.parameters[1].name = "head";
  t.backward(1);
  Training::set(*t.parameters[1].grad, 299, INFINITY);
  t.step();
  EXPECT_EQ(t.optimizer.take_warning(), std::nullopt);
  wait_for_gpus();
  EXPECT_PRED_FORMAT2(IsSubstring, "\"head\" is not finite", t.optimizer.take_warning().value_or(""));
}

TEST_F(Devices, TheCpuAndTwoGpusShareOneNormAndOneSkip) {
  Training cpu(cases()[0], {kShapes, {kCpu}}, kEverything);
  Training mixed(cases()[0], {kShapes, {kGpu, kCpu, kOtherGpu}}, kEverything);
  for (unsigned step = 1; step <= 6; ++step) {
    for (Training* t : {&cpu, &mixed}) {
      t->backward(step);
      if (step >= 2 && step <= 4) Training::set(*t->parameters[step - 2].grad, 0, NAN);
      t->step();
    }
    expect_same_tensors(cpu, mixed);
    expect_same_metrics(cpu, mixed);
    EXPECT_EQ(cpu.optimizer.take_warning(), mixed.optimizer.take_warning());
  }
}

TEST_F(Devices, ParametersOnTheCpuWaitForARateOnTheGpu) {
  Training plain(cases()[0], {kShapes, {kCpu}}, {{"lr", 0.25}});
  Training waiting(cases()[0], {kShapes, {kCpu}});
  Memory memory;
  const TensorView lr = memory.make(0, "lr", {}, DType::float32, kOtherGpu);
  waiting.groups[0].lr = lr;
  Training::set(lr, 0, 0.25F);
  for (Training* t : {&plain, &waiting}) t->train(1, 1);
  expect_same_tensors(plain, waiting);
}

TEST_F(Devices, AGpuThatDoesNotExistIsAnError) {
  HeapAllocator memory;
  float value = 1;
  const TensorView tensor = {.data = &value, .device = {Device::cuda, 2}};
  const Group groups[] = {{cases()[0].options}};
  const Parameter parameters[] = {{.weight = tensor, .grad = tensor}};
  EXPECT_PRED_FORMAT2(IsSubstring, "looking for the parameter's GPU",
                      error_of([&] { Optimizer(memory).step(groups, parameters); }));
}

TEST_F(Graphs, ReplaysOfACapturedStepEqualEagerSteps) {
  Options options = kEverything;
  options["capturable"] = true;
  Training cpu(cases()[0], {kShapes, {kCpu}}, options);
  Training gpu(cases()[0], {kShapes}, options);
  for (Training* t : {&cpu, &gpu}) {
    const Device device = t->parameters[0].weight.device;
    const TensorView lr = t->memory.make(0, "lr", {}, DType::float32, device);
    t->groups[0].lr = lr;
    t->train(1, 1);
    const std::deque<Work> graph =
        t == &gpu ? capture([&] { t->step(); }) : std::deque<Work>{[&] { t->step(); }};
    for (unsigned step = 2; step <= 7; ++step) {
      t->backward(step);
      Training::set(lr, 0, 0.1F / float(step));
      if (step == 3) Training::set(*t->parameters[1].grad, 0, NAN);
      for (const Work& work : graph) on(device, work);
      wait_for_gpus();
      if (step != 4) continue;
      // A checkpoint, and eager steps with other options, must leave the graph's own options alone.
      t->optimizer.restore(t->groups, t->optimizer.progress(t->groups));
      t->groups[0].options["weight_decay"] = 0.5;
      t->train(10, 12);
      t->groups[0].options["weight_decay"] = 0.1;
    }
  }
  expect_same_tensors(cpu, gpu);
  expect_same_metrics(cpu, gpu);
}

TEST_F(Graphs, ACaptureThatWouldGoWrongIsRefusedAndRecordsNothing) {
  const auto expect_refusal = [](const Work& work, const char* remedy) {
    std::string error;
    EXPECT_TRUE(capture([&] { error = error_of(work); }).empty());
    EXPECT_PRED_FORMAT2(IsSubstring, remedy, error);
  };
  Training plain(cases()[0], {kShapes});
  plain.train(1, 1);
  expect_refusal([&] { plain.step(); }, "capturable=True");
  expect_refusal([&] { (void)plain.optimizer.metrics(); }, "Ask after a replay");

  const Options capturable = {{"capturable", true}, {"metrics_every", 0}};
  Training fresh(cases()[0], {kShapes}, capturable);
  expect_refusal([&] { fresh.step(); }, "Run one step");

  Training scalars(cases()[0], {kShapes}, {{"capturable", true}, {"metrics_every", 0}, {"skip_sigma", 6}});
  scalars.train(1, 1);
  for (const Device device : {kCpu, kOtherGpu}) {
    const TensorView scalar = scalars.memory.make(0, "scalar", {}, DType::float32, device);
    expect_refusal([&] { scalars.step({.loss = scalar}); }, "'loss' is on c");
    scalars.groups[0].lr = scalar;
    expect_refusal([&] { scalars.step(); }, "'lr' of group 0 is on c");
    scalars.groups[0].lr.reset();
  }

  Training mixed(cases()[0], {kShapes, {kGpu, kCpu}}, capturable);
  mixed.train(1, 1);
  expect_refusal([&] { mixed.step(); }, "on one GPU");
}

}  // namespace
}  // namespace emulated
