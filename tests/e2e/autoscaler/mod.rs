mod beside_provisioners;
mod down;
mod failures;
mod life;
mod up;
