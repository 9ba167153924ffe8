# Run by `emulate`, in its cache folder, with HERE, PROJECT, TORCH and CUDA set.
VPATH = $(HERE):$(PROJECT)/csrc/copy
CXXFLAGS = -std=c++20 -O2 -g1 -fPIC -Wall -I$(PROJECT)/csrc -isystem $(CUDA)/include \
           -isystem $(TORCH)/include -isystem $(TORCH)/../nvidia/nccl/include

all: libemulated_ops.so libcuda.so.1 libnvidia-ml.so.1 shared_runtime.cmake

RUNTIME = devices.o launches.o memory.o races.o report.o streams.o

libemulator.so: $(RUNTIME) kernels.o nccl.o
	$(CXX) -shared -Wl,-soname,$@ -o $@ $^

libcuda.so.1 libnvidia-ml.so.1: | libemulator.so
	ln -sf libemulator.so $@

libemulated_ops.so: ops.o
	$(CXX) -shared -o $@ $^ -L$(TORCH)/lib -lc10 -lc10_cuda -ltorch_cpu

shared_runtime.cmake:
	echo 'set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)' > $@

$(RUNTIME): device.h state.h
kernels.o nccl.o ops.o: device.h
kernels.o: gpu_threads.h job.h
ops.o: CXXFLAGS += -O0
