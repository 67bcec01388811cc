# Targets for the tests. kernels/CMakeLists.txt adds this folder if FPMIX_TESTS is on.
file(GLOB abi_tests native/*.cc)
add_executable(abi_test ${abi_tests})
target_link_libraries(abi_test PRIVATE fpmix Threads::Threads)

# The shipped CUDA sources, as C++ over the shim.
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
                            "-xc++;-Wno-unknown-pragmas;-fno-strict-aliasing")
set_source_files_properties(cuda/shim/fibers.cc PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
add_library(fpmix_emulated SHARED ${cuda_sources} ../kernels/cuda/blas.cc cuda/shim/fibers.cc ${common} ${handlers})
target_include_directories(fpmix_emulated PRIVATE cuda/shim ../kernels/cpu)
target_link_libraries(fpmix_emulated PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

add_library(blas_double SHARED cuda/blas_double.cc)
target_compile_options(blas_double PRIVATE -O2 -fno-sanitize=thread)
set_target_properties(blas_double PROPERTIES CXX_VISIBILITY_PRESET default)
if(FPMIX_REAL_BLAS)  # a folder with cuBLASLt's include/ and lib/, and CUDA's headers
  file(GLOB real_blas ${FPMIX_REAL_BLAS}/lib/libcublasLt.so*)
  target_compile_definitions(blas_double PRIVATE FPMIX_REAL_BLAS)
  target_include_directories(blas_double SYSTEM PRIVATE ${FPMIX_REAL_BLAS}/include ${FPMIX_CUDA_HEADERS} ../kernels/cuda)
  target_link_libraries(blas_double PRIVATE ${real_blas})
endif()

add_executable(emulated_test ${abi_tests})
target_compile_definitions(emulated_test PRIVATE FPMIX_EMULATED)
target_link_libraries(emulated_test PRIVATE fpmix_emulated Threads::Threads ${CMAKE_DL_LIBS})
add_dependencies(emulated_test blas_double)

# The shipped product for AVX512-BF16, and the choice of it, over an emulation of its instructions.
if(TARGET loops_avx2)
  file(GLOB bf16_tests native/bf16/*.cc)
  set(cpu ../kernels/cpu)
  add_executable(bf16_test ${bf16_tests} native/product_bits.cc ${cpu}/loops/bf16.cc ${cpu}/gemm.cc ${cpu}/isa.cc ${cpu}/parallel.cc)
  target_include_directories(bf16_test PRIVATE ${cpu})
  target_compile_definitions(bf16_test PRIVATE FPMIX_AVX512BF16)
  target_compile_options(bf16_test PRIVATE ${avx2} -Wno-psabi -include ${CMAKE_CURRENT_SOURCE_DIR}/native/bf16/emulation.h)
  target_link_libraries(bf16_test PRIVATE Threads::Threads)
endif()
