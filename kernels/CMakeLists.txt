cmake_minimum_required(VERSION 3.18)
project(fpmix LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler found: fpmix will run on its slower portable back end.")
  return()
endif()
enable_language(CXX)

option(FPMIX_XLA "Build the XLA FFI handlers" ON)
option(FPMIX_ABI_TEST "Build the test program of the C ABI" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# A contracted multiply-add rounds once instead of twice, and only on some processors.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra)
include_directories(include)
find_package(Threads REQUIRED)

file(GLOB drivers CONFIGURE_DEPENDS cpu/*.cc)
add_library(fpmix SHARED ${drivers})
target_link_libraries(fpmix PRIVATE Threads::Threads)

# The inner loops are written once and compiled once per instruction set.
function(add_loops isa)
  add_library(loops_${isa} OBJECT cpu/loops/loops.cc)
  target_compile_definitions(loops_${isa} PRIVATE FPMIX_LOOPS=${isa}_loops)
  target_compile_options(loops_${isa} PRIVATE ${ARGN})
  target_sources(fpmix PRIVATE $<TARGET_OBJECTS:loops_${isa}>)
endfunction()

add_loops(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_loops(avx2 ${avx2})
  add_loops(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

if(FPMIX_XLA)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE jaxlib_missing)
  if(jaxlib_missing)
    message(FATAL_ERROR "The build needs jaxlib's headers: pip install jaxlib")
  endif()
  file(GLOB handlers CONFIGURE_DEPENDS xla/*.cc)
  target_sources(fpmix PRIVATE ${handlers})
  target_include_directories(fpmix SYSTEM PRIVATE ${jaxlib}/include)
endif()

if(FPMIX_ABI_TEST)
  file(GLOB abi_tests ../tests/native/*.cc)
  add_executable(abi_test ${abi_tests})
  target_link_libraries(abi_test PRIVATE fpmix Threads::Threads)
endif()

install(TARGETS fpmix LIBRARY DESTINATION fpmix_kernels)
