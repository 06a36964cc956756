#pragma once

// For what every launch reads: one instruction instead of a call. It costs nothing more, because
// malloc's hooks put all of this library's thread-locals in the static block. The compiler's flag
// for this would force libstdc++'s there too, which fails if another library has used them.
#define OVERSUB_FAST_THREAD_LOCAL [[gnu::tls_model("initial-exec")]] constinit thread_local
