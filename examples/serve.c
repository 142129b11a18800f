// Runs an export through TensorFlow's C API, with no Python. docs/serving.md says how to build it.
// The model has one float32 input, read from stdin, and one output, written to stdout as raw bytes.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensorflow/c/c_api.h"

enum { kFirstSize = 5, kMaxRank = 8 };

static void fail(const char* what, const char* why) {
  fprintf(stderr, "%s: %s\n", what, why);
  exit(1);
}

static void check(const TF_Status* status, const char* what) {
  if (TF_GetCode(status) != TF_OK) fail(what, TF_Message(status));
}

static TF_Output first_output_of(TF_Graph* graph, const char* name) {
  TF_Output output = {TF_GraphOperationByName(graph, name), 0};
  if (!output.oper) fail(name, "the model has no such op");
  return output;
}

static TF_Tensor* read_input(int rank, char** sizes) {
  int64_t shape[kMaxRank];
  size_t bytes = sizeof(float);
  for (int i = 0; i < rank; ++i) {
    shape[i] = atoi(sizes[i]);
    if (shape[i] < 1 || (size_t)shape[i] > INT32_MAX / bytes) fail(sizes[i], "bad size");
    bytes *= (size_t)shape[i];
  }
  TF_Tensor* x = TF_AllocateTensor(TF_FLOAT, shape, rank, bytes);
  if (fread(TF_TensorData(x), 1, bytes, stdin) != bytes || getchar() != EOF) {
    fail("stdin", "its length does not match the shape");
  }
  return x;
}

int main(int argc, char** argv) {
  if (argc <= kFirstSize || argc > kFirstSize + kMaxRank) {
    fail("usage", "serve LIBRARY|- SAVED_MODEL INPUT_OP OUTPUT_OP SIZE... < input > output");
  }
  TF_Tensor* x = read_input(argc - kFirstSize, argv + kFirstSize);
  TF_Status* status = TF_NewStatus();

  // The library registers the ops, so it comes before the model. A stock export needs none.
  if (strcmp(argv[1], "-") != 0) {
    TF_DeleteLibraryHandle(TF_LoadLibrary(argv[1], status));  // the library itself stays loaded
    check(status, "cannot load the library");
  }

  const char* tag = "serve";
  TF_Graph* graph = TF_NewGraph();
  TF_SessionOptions* options = TF_NewSessionOptions();
  TF_Session* session =
      TF_LoadSessionFromSavedModel(options, NULL, argv[2], &tag, 1, graph, NULL, status);
  check(status, "cannot load the model");

  // A server repeats this call for each batch, from any number of threads.
  TF_Output input = first_output_of(graph, argv[3]), output = first_output_of(graph, argv[4]);
  TF_Tensor* y = NULL;
  TF_SessionRun(session, NULL, &input, &x, 1, &output, &y, 1, NULL, 0, NULL, status);
  check(status, "cannot run the model");
  size_t bytes = TF_TensorByteSize(y);
  if (fwrite(TF_TensorData(y), 1, bytes, stdout) != bytes || fflush(stdout) != 0) {
    fail("stdout", "cannot write the result");
  }

  TF_DeleteTensor(x);
  TF_DeleteTensor(y);
  TF_DeleteSession(session, status);
  TF_DeleteSessionOptions(options);
  TF_DeleteGraph(graph);
  TF_DeleteStatus(status);
  return 0;
}
