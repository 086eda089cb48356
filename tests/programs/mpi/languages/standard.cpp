// A C++ program, with the standard library's clocks, randomness and timed waits.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <chrono>
#include <complex>
#include <condition_variable>
#include <iostream>
#include <random>
#include <thread>

#include "../collectives/check.h"

using namespace std::chrono;

// The standard library reads the clock around a timed wait.
static bool waits_for_thread() {
    std::mutex mutex;
    std::condition_variable changed;
    bool ready = false;
    std::unique_lock<std::mutex> lock(mutex);
    std::thread other([&] {
        std::this_thread::sleep_for(milliseconds(20));
        std::lock_guard<std::mutex> held(mutex);
        ready = true;
        changed.notify_one();
    });
    bool woken = changed.wait_for(lock, seconds(30), [&] { return ready; });
    lock.unlock();
    other.join();
    return woken;
}

int main() {
    begin();
    std::complex<double> sum(1, world_rank);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_C_DOUBLE_COMPLEX, MPI_SUM, MPI_COMM_WORLD);
    CHECK(sum == std::complex<double>(world_size, world_size * (world_size - 1) / 2));
    if (world_rank == 0) std::cout << "collectives" << std::endl;

    CHECK(waits_for_thread());
    long long mine[] = {std::random_device()(), steady_clock::now().time_since_epoch().count(),
                        system_clock::now().time_since_epoch().count()};
    long long before[3], after[3];
    MPI_Allreduce(mine, before, 3, MPI_LONG_LONG, MPI_BXOR, MPI_COMM_WORLD);
    may_die("read");
    MPI_Allreduce(mine, after, 3, MPI_LONG_LONG, MPI_BXOR, MPI_COMM_WORLD);
    CHECK(memcmp(before, after, sizeof before) == 0);
    passed("ambient");
    return MPI_Finalize();
}
