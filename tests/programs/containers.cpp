// Variables of many shapes, and a second thread, for a debugger to show.
#include <map>
#include <string>
#include <thread>
#include <vector>

struct Base {
    int inherited = 1;
};

class Grid : public Base {
    int hidden = 3;

  public:
    union {
        int whole = 2;
        float fraction;
    };
    double cells[5000000];
};

static Grid global;

static void work(int share) {
    global.cells[0] = share; // in the worker
}

int main() {
    Grid *grid = &global;
    grid->cells[4999999] = 7;
    std::vector<double> weights(250, 0.5);
    std::map<std::string, int> ages{{"ada", 36}};
    std::thread(work, 5).join();
    return weights[201] == 9 && grid->cells[4999998] == 8 ? 0 : 1;
}
