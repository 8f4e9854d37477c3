cmake_minimum_required(VERSION 3.13)
project(consumer C)

find_package(firt 0.1 REQUIRED) # a host that asks for an earlier release takes this one
find_package(Lua 5.4 REQUIRED)

foreach(kind "" _static)
  add_executable(host${kind} host.c)
  target_link_libraries(host${kind} firt::firt${kind})

  add_executable(lua_host${kind} lua_host.c)
  target_include_directories(lua_host${kind} PRIVATE ${LUA_INCLUDE_DIR})
  target_link_libraries(lua_host${kind} firt::lua${kind} ${LUA_LIBRARIES})
endforeach()
