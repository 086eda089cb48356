// `write` saves a state by way of a temporary name, and a text file. `read` prints what they hold.
#include <filesystem>
#include <fstream>
#include <iostream>
#include <numeric>
#include <vector>

template <class Stream> static Stream opened(const char *name, std::ios::openmode mode = {})
{
    Stream stream;
    stream.exceptions(std::ios::failbit | std::ios::badbit);
    stream.open(name, mode);
    return stream;
}

int main(int, char **argv)
{
    std::vector<long> state(200000);
    auto *bytes = reinterpret_cast<char *>(state.data());
    if (argv[1] == std::string("write")) {
        std::iota(state.begin(), state.end(), 1);
        auto binary = opened<std::ofstream>("state.tmp", std::ios::binary);
        binary << "begun";
        binary.write(bytes, state.size() * sizeof(long)).seekp(0) << "ended";
        binary.close();
        std::filesystem::rename("state.tmp", "state.bin");
        for (auto mode : {std::ios::trunc, std::ios::out}) {
            auto text = opened<std::ofstream>("table.txt", mode);
            for (int line = 0; line < (mode == std::ios::out ? 3000 : 5000); line++)
                text << line << ' ' << line / 7.0 << std::endl;
        }
    } else {
        std::string mark(5, ' ');
        opened<std::ifstream>("state.bin").read(mark.data(), 5).read(bytes, state.size() * sizeof(long));
        std::cout << mark << ' ' << std::accumulate(state.begin(), state.end(), 0L) << ' '
                  << std::filesystem::file_size("state.bin") << '\n'
                  << opened<std::ifstream>("table.txt").rdbuf();
    }
}
