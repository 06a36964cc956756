#pragma once

// Puts the shim in front of malloc in a process that was started without it, by pointing the
// import slots of the loaded libraries at it. Some calls will always be missed, such as a free
// through a stored pointer. So the hooks may then refuse a block, but never put one in a file.
namespace oversub::host {

// False if it is preloaded already, or if the program's allocator is not the C library's.
bool load_shim();

// For each library that has been loaded since the last call. Cheap if there is none. Not for two
// threads at once.
void redirect_mallocs();

}  // namespace oversub::host
