/* Loads a JVM "before" or "after" MPI_Init, has it catch null pointers, and then crashes outside it. */
#include <dlfcn.h>
#include <jni.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv) {
    JavaVM *vm;
    JNIEnv *java;
    JavaVMOption options[] = {{"-Xint"}, {"-XX:+UseSerialGC"}};
    JavaVMInitArgs settings = {.version = JNI_VERSION_1_8, .nOptions = 2, .options = options};
    int is_before = !strcmp(argv[1], "before"), exceptions = 0;
    if (!is_before) MPI_Init(&argc, &argv);
    __typeof__(JNI_CreateJavaVM) *create = dlsym(dlopen(argv[2], RTLD_NOW), "JNI_CreateJavaVM");
    if (!create || create(&vm, (void **)&java, &settings) != JNI_OK) return 2;
    if (is_before) MPI_Init(&argc, &argv);

    /* The JVM does not test for null, but turns the fault into an exception. */
    jclass string = (*java)->FindClass(java, "java/lang/String");
    jmethodID value_of = (*java)->GetStaticMethodID(java, string, "valueOf", "([C)Ljava/lang/String;");
    for (int round = 0; round < 100; round++) {
        (*java)->CallStaticObjectMethod(java, string, value_of, NULL);
        exceptions += (*java)->ExceptionCheck(java);
        (*java)->ExceptionClear(java);
    }
    printf("%d exceptions\n", exceptions);
    fflush(stdout);

    int *volatile nowhere = NULL;
    *nowhere = 1;
    return MPI_Finalize();
}
