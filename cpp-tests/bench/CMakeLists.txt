add_executable(benchmark main.cpp contenders.cpp measure.cpp synthetic.cpp traces.cpp tiny_kernel.cu)
target_compile_options(benchmark PRIVATE -O2)
target_link_libraries(benchmark PRIVATE rmm-26.10)

add_portable_folder(bench benchmark)
install(PROGRAMS report.py DESTINATION . COMPONENT bench)
