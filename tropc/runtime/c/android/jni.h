/* What the binding uses of the Java Native Interface, so that building it needs neither a JDK nor the NDK.
 * The specification fixes each function's place in the table. */
#include <stdint.h>

#define JNIEXPORT __attribute__((visibility("default")))
#define JNICALL

typedef int32_t jint, jsize;
typedef int64_t jlong;
typedef void *jobject, *jclass, *jstring, *jlongArray, *jobjectArray;
typedef const struct JNINativeInterface *JNIEnv;

struct JNINativeInterface {
  void *before_167[167];
  jstring (*NewStringUTF)(JNIEnv *, const char *);
  void *before_204[204 - 168];
  void (*GetLongArrayRegion)(JNIEnv *, jlongArray, jsize, jsize, jlong *);
  void *before_230[230 - 205];
  void *(*GetDirectBufferAddress)(JNIEnv *, jobject);
};
