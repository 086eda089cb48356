mod crashes;
mod disk;
mod epochs;
mod steps;
mod support;
