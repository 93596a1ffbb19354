mod down;
mod failures;
mod life;
mod up;
