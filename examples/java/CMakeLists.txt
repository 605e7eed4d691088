# The Java class of an Android bundle, on this machine's JVM. The model's code needs nothing of Android, so only
# the binding is built again.
#
# tropc compile examples/digits.onnx --target android -o digits
# cmake -S examples/java -B build -DBUNDLE=$PWD/digits && cmake --build build
# java -Djava.library.path=build -jar build/classify.jar
cmake_minimum_required(VERSION 3.24)
project(classify C)

set(BUNDLE "" CACHE PATH "The folder that tropc compile --target android wrote for digits.onnx")
if(NOT EXISTS "${BUNDLE}/digits_jni.c")
  message(FATAL_ERROR "Compile examples/digits.onnx for android, and give its folder as -DBUNDLE=...")
endif()
add_subdirectory("${BUNDLE}" digits)

find_package(Java REQUIRED COMPONENTS Development)
if(NOT JAVA_HOME AND NOT DEFINED ENV{JAVA_HOME})  # FindJNI alone misses Debian's newer JDKs
  file(REAL_PATH "${Java_JAVAC_EXECUTABLE}" javac)
  get_filename_component(JAVA_HOME "${javac}/../.." ABSOLUTE)
endif()

find_package(JNI REQUIRED COMPONENTS JVM)
add_library(digits_jni MODULE "${BUNDLE}/digits_jni.c")
target_link_libraries(digits_jni PRIVATE JNI::JNI tropc::digits tropc_pool)

include(UseJava)
add_jar(classify SOURCES Classify.java "${BUNDLE}/java/ai/tropc/DigitsModel.java" ENTRY_POINT Classify)
