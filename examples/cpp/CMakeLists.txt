# cmake -S examples/cpp -B build -DCMAKE_PREFIX_PATH=FOLDER/bundle && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(server CXX)

find_package(bundle CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_executable(server server.cpp)
target_compile_features(server PRIVATE cxx_std_17)
target_link_libraries(server PRIVATE bundle::static Threads::Threads)
