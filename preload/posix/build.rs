fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // glibc registers a thread-local's destructor under the loader's lock, which a program holds while it waits for
    // an agent in a library's constructor. Without that function Rust's library uses a pthread key.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--wrap=__cxa_thread_atexit_impl");
}
