# Compiles SOURCE to OUTPUT.ptx and OUTPUT.fatbin, and writes each as a string literal to the same
# name with .inc added.

get_filename_component(folder ${OUTPUT} DIRECTORY)
file(MAKE_DIRECTORY ${folder})
set(nvcc ${NVCC} -ccbin ${HOST_COMPILER} -allow-unsupported-compiler)
execute_process(COMMAND_ERROR_IS_FATAL ANY
  COMMAND ${nvcc} --ptx -std=c++17 -arch=compute_75 -I${ROOT} ${SOURCE} -o ${OUTPUT}.ptx)

# A driver refuses PTX that is marked newer than itself. The kernels need nothing recent, which
# assembling them under the older mark proves.
file(READ ${OUTPUT}.ptx text)
string(REGEX REPLACE "\\.version [0-9.]+" ".version 6.4" text "${text}")
string(REGEX REPLACE "\\.target sm_75" ".target sm_70" text "${text}")
string(REGEX REPLACE "//[^\n]*" "" text "${text}")
file(WRITE ${OUTPUT}.ptx "${text}")
file(WRITE ${OUTPUT}.ptx.inc "R\"ptx(${text})ptx\"\n")

# The driver takes a second or two to compile the PTX, which the data-centre GPUs are spared.
execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND ${NVCC} --list-gpu-code OUTPUT_VARIABLE known)
string(REGEX MATCHALL "sm_(80|90|100)" targets "${known}")
list(REMOVE_DUPLICATES targets)
list(JOIN targets "," targets)
execute_process(COMMAND_ERROR_IS_FATAL ANY
  COMMAND ${nvcc} --fatbin -arch=compute_75 -code=${targets} ${OUTPUT}.ptx -o ${OUTPUT}.fatbin)
file(READ ${OUTPUT}.fatbin hex HEX)
string(REGEX REPLACE "(..)" "\\\\x\\1" hex "${hex}")
file(WRITE ${OUTPUT}.fatbin.inc "\"${hex}\"\n")
