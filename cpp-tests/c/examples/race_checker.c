// Finds a race with no GPU, on every run: a copy on the default stream, then a kernel on a
// non-blocking stream, which does not wait for it.
#include <millpond.h>
#include <stdio.h>
#include <stdlib.h>

static void must(millpond_status status) {
  if (status == MILLPOND_OK) return;
  fprintf(stderr, "%s\n", millpond_last_error());
  exit(1);
}

// Stands for the code under test: each copy and kernel is declared by what it touches.
static size_t hazards_of_pipeline(int wait_for_the_copy) {
  const size_t bytes = 1 << 20;
  millpond_stream compute;
  void *input;
  must(millpond_sim_stream_create(0, MILLPOND_SIM_NON_BLOCKING, &compute));
  must(millpond_malloc_async(&input, bytes, MILLPOND_STREAM_LEGACY));

  must(millpond_sim_write(MILLPOND_STREAM_LEGACY, input, bytes, "cudaMemcpy of the input"));
  if (wait_for_the_copy) must(millpond_sim_wait(compute, MILLPOND_STREAM_LEGACY));
  must(millpond_sim_read(compute, input, bytes, "the clustering kernel"));

  size_t count;
  char *report;
  must(millpond_sim_take_hazards(&count, &report));
  printf("%s the wait: %zu hazards\n%s", wait_for_the_copy ? "With" : "Without", count, report);
  millpond_string_free(report);

  must(millpond_sim_synchronize(MILLPOND_STREAM_LEGACY));
  must(millpond_free_async(input, compute));
  must(millpond_sim_stream_destroy(compute));
  return count;
}

int main(void) {
  must(millpond_configure_defaults("driver=sim"));
  const size_t racing = hazards_of_pipeline(0);
  const size_t ordered = hazards_of_pipeline(1);
  return racing > 0 && ordered == 0 ? 0 : 1;
}
