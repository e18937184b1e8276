// Stands in for a CUDA driver that loads but cannot serve: the toolkit's stub, whose every call
// gives CUDA_ERROR_STUB_LIBRARY, or one that predates CUDA 12.
int cuInit(unsigned flags) {
  (void)flags;
  return RESULT;
}

int cuDriverGetVersion(int *version) {
  if (RESULT == 0) *version = 11080;
  return RESULT;
}
