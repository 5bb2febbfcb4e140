if(WARPLINE_CLI)
  add_subdirectory(cli)
endif()
