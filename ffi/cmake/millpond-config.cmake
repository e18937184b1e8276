# Defines millpond::millpond (shared) and millpond::millpond_static.
include("${CMAKE_CURRENT_LIST_DIR}/millpond-targets.cmake")
