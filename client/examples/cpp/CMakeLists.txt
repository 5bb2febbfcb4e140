# A project of its own, which uses an installed Warpline.
cmake_minimum_required(VERSION 3.25)
project(next_token CXX)

find_package(warpline REQUIRED)
add_executable(next_token next_token.cc)
target_link_libraries(next_token PRIVATE warpline::client)
