#pragma once

#include <span>
#include <type_traits>

namespace oversub::host {

struct Interposition {
  // `original_` is set to the function that is replaced, before any call can arrive.
  template <class Function>
  Interposition(const char* name_, std::type_identity_t<Function>* replacement_,
                Function*& original_)
      : name(name_),
        replacement(reinterpret_cast<void*>(replacement_)),
        original(reinterpret_cast<void**>(&original_)) {}
  // Takes effect only if this is another name for a function of the list.
  Interposition(const char* alias, void* replacement_) : name(alias), replacement(replacement_) {}

  const char* name;
  void* replacement;
  void** original = nullptr;
};

// Sends the program's calls of these functions to their replacements: from the libraries that are
// loaded, from those that come later, and through dlsym with any handle. Our own libraries go on
// calling the originals. Only an address that the program has copied before now escapes.
void interpose(std::span<const Interposition>);

// Sends the calls of these functions that loaded libraries have already bound to one replacement.
// This can be done while the program runs, and again for what it has loaded or bound since.
void redirect_bound_calls(std::span<void* const> functions, void* replacement);

// Around a fork, in parent and child: a child would find the list of libraries locked.
void hold_off_redirection();
void allow_redirection();

}  // namespace oversub::host
