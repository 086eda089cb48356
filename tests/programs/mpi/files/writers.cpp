#include <filesystem>
#include <fstream>
#include <string>

#define OMPI_SKIP_MPICXX
#include "steps.h"

int main(int count, char **words) {
    int rank;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    std::string own = "." + std::to_string(rank);
    std::ofstream log("log" + own, std::ios::app);
    for (int step = 1; step <= std::stoi(words[1]); step++) {
        long sum = 0;
        std::ifstream("sum" + own) >> sum;
        std::ofstream("new" + own) << sum + step;
        std::filesystem::rename("new" + own, "sum" + own);
        log << sum << ' ' << std::filesystem::file_size("sum" + own) << std::endl;
        std::filesystem::copy_file("log" + own, "copy" + own + "." + std::to_string(step));
        meet(rank, step);
    }
    MPI_Finalize();
}
