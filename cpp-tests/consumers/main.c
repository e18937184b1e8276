// Runs plain.c, which may be in a shared object, and the other Rust library if there is one.
int use_millpond(void);
int other_catches_its_panic(void);

int main(void) {
#ifdef WITH_OTHER_RUST
  if (!other_catches_its_panic()) return 1;
#endif
  return use_millpond();
}
