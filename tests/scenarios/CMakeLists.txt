find_package(nlohmann_json REQUIRED)

add_executable(scenario-driver driver.cc)
target_link_libraries(scenario-driver PRIVATE warpline::client nlohmann_json::nlohmann_json)
target_compile_options(scenario-driver PRIVATE -O0)
