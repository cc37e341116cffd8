add_library(cuda_emulator STATIC cublas.cpp ptx.cpp runtime.cpp threads.cpp)
target_include_directories(cuda_emulator PUBLIC include)
target_compile_features(cuda_emulator PUBLIC cxx_std_17)
# Kernels read memory through whichever type is widest, as nvcc allows.
target_compile_options(cuda_emulator PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:-fno-strict-aliasing;-Wno-unknown-pragmas>")
target_link_libraries(cuda_emulator PUBLIC common)
