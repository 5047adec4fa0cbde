cmake_minimum_required(VERSION 3.25)
project(train_layer LANGUAGES CXX)

# Configure with -Dtorchfp8_DIR="$(python -m torchfp8 --cmake-dir)".
find_package(torchfp8 CONFIG REQUIRED)

add_executable(train_layer train_layer.cpp)
target_link_libraries(train_layer PRIVATE torchfp8::torchfp8)
