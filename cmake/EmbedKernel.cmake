# Compiles SOURCE to the file PTX, and writes that as a string literal to PTX.inc. The driver
# compiles it for whichever GPU is there.

get_filename_component(folder ${PTX} DIRECTORY)
file(MAKE_DIRECTORY ${folder})
execute_process(COMMAND_ERROR_IS_FATAL ANY
  COMMAND ${NVCC} --ptx -std=c++17 -arch=compute_75 -ccbin ${HOST_COMPILER}
          -allow-unsupported-compiler -I${ROOT} ${SOURCE} -o ${PTX})

# A driver refuses PTX that is marked newer than itself. The kernel needs nothing recent, which
# assembling it under the older mark proves.
file(READ ${PTX} text)
string(REGEX REPLACE "\\.version [0-9.]+" ".version 6.4" text "${text}")
string(REGEX REPLACE "\\.target sm_75" ".target sm_70" text "${text}")
string(REGEX REPLACE "//[^\n]*" "" text "${text}")
file(WRITE ${PTX} "${text}")
execute_process(COMMAND_ERROR_IS_FATAL ANY
  COMMAND ${NVCC} --cubin -arch=sm_75 -ccbin ${HOST_COMPILER} ${PTX} -o ${PTX}.cubin)

file(WRITE ${PTX}.inc "R\"ptx(${text})ptx\"\n")
